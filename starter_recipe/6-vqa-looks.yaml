# What only pixels tell, such as colours, from the few real photos. The other questions keep it from forgetting.
extends: null
model: 5-vqa
answers: boxes/answers.json
corpora:
  - {table: photos/questions.jsonl, regions: photos/store, ratio: 4}
  - {table: photos/described/vqa.jsonl, regions: photos/store, ratio: 2}
  - {table: boxes/questions.jsonl, regions: boxes/store, ratio: 4}
validation_sets:
  - {table: held_out/questions.jsonl, regions: held_out/store}
freeze: [word_embeddings]
batch_tokens: 1100
max_steps: 900
learning_rate: 6.0e-5
head_lr_multiplier: 20
warmup_steps: 0.05
logging_steps: 100
save_steps: 0.2
save_total_limit: 1
