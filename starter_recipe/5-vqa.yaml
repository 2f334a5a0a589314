extends: null
model: 3-pretrain
answers: boxes/answers.json
corpora:
  - {table: boxes/questions.jsonl, regions: boxes/store, ratio: 20}
  - {table: boxes/described/vqa.jsonl, regions: boxes/store}
freeze: [word_embeddings]
batch_tokens: 4400
max_steps: 6000
learning_rate: 3.0e-4
head_lr_multiplier: 5
warmup_steps: 0.03
logging_steps: 200
save_steps: 0.1
save_total_limit: 1
