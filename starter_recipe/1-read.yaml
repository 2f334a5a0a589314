# The reader learns what sentences claim. Paths start from the folder that `python -m starter_recipe` works in.
extends: null
model: sentence-transformers/all-MiniLM-L6-v2
grounding: true
num_hidden_layers: 4
objectives: {read: 1}
corpora:
  - {table: photos/described/readings.jsonl, regions: photos/store}
validation_sets:
  - {table: held_out/described/readings.jsonl, regions: held_out/store}
freeze: [word_embeddings]
batch_size: 48
max_steps: 7000
learning_rate: 5.0e-4
warmup_steps: 0.04
logging_steps: 100
save_steps: 0.1
save_total_limit: 1
