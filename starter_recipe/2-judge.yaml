# How far to trust the detector and SigLIP, from photos that compete for one sentence.
extends: null
model: 1-read
objectives: {judge: 1}
corpora:
  - {table: photos/described/searches.jsonl, regions: photos/store}
validation_sets:
  - {table: held_out/described/searches.jsonl, regions: held_out/store}
freeze: [word_embeddings]
batch_size: 20
max_steps: 2000
learning_rate: 8.0e-3
warmup_steps: 0.03
logging_steps: 100
save_steps: 0.1
save_total_limit: 1
