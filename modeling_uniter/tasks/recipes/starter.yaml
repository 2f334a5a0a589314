# What changes in each task's `laptop` when the start descends from the starter. The additions are left out too.
all:
  model: starter
  max_epochs: 6 # beyond them, it learns a small table by heart and forgets what it knew
first: # for the first starter, which has no head for masked words or regions
  all: {model: starter}
  pretrain: {objectives: {itm: 1}, wra_weight: 0.0, batch_size: 32, learning_rate: 3.0e-5, max_steps: 400}
pretrain:
  objectives: {itm: 2, mlm: 2, mrfr: 1, mrc_kl: 1}
  batch_size: 32
  learning_rate: 1.0e-4
  max_steps: 400
retrieval:
  learning_rate: 2.0e-5
vqa:
  head_lr_multiplier: 3
  learning_rate: 5.0e-5
  max_steps: 400
referring:
  head_lr_multiplier: 1
  learning_rate: 5.0e-5
  max_steps: 400
classification:
  head_lr_multiplier: 3
  learning_rate: 5.0e-5
  max_steps: 400
