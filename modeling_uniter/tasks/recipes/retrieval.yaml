# `base` is the original's hard-negative run on COCO and Flickr30k, and `large` that on COCO. Its loss adds the two
# directions where ours averages them, so its clipping threshold of 2 is 1 here.
laptop:
  linear_steps: 200
  hard_negative_rate: 0.5
  num_negatives: 1
  num_hard_negatives: 0
  batch_size: 16
  learning_rate: 5.0e-5
  max_steps: 400
base: &base
  num_negatives: 399
  num_hard_negatives: 31
  margin: 0.2
  batch_size: 128
  micro_batches: 128
  learning_rate: 5.0e-5
  max_steps: 5000
  max_grad_norm: 1.0
  eval_steps: 500
  save_steps: 500
large:
  <<: *base
  learning_rate: 3.0e-5
large-flickr: *base
base-random-negatives:
  <<: *base
  num_negatives: 1
  num_hard_negatives: 0
  batch_size: 1280
  micro_batches: 32
  max_steps: 20000
  max_grad_norm: 0.5
  eval_steps: 2000
  save_steps: 2000
