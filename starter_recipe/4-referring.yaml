extends: null
model: 3-pretrain
corpora:
  - {table: boxes/phrases.jsonl, regions: boxes/store, ratio: 12}
  - {table: boxes/described/referring.jsonl, regions: boxes/store}
freeze: [word_embeddings]
batch_tokens: 4000
max_steps: 3500
learning_rate: 3.0e-4
warmup_steps: 0.04
logging_steps: 200
save_steps: 0.1
save_total_limit: 1
