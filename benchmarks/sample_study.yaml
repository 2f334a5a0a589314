# The ablation on the COCO sample, cut to about ten minutes a row on one core.
# Copy it beside the tables of sample_tables.py; the store is that of docs/results.md.
regions: ../store
in_domain: [{table: captions.jsonl, split: train}]
pretrain:
  <<: &shared
    extends: null
    warmup_steps: 0.1
    hidden_dropout_prob: 0.1
    attention_probs_dropout_prob: 0.0
    save_steps: 0.5
    save_total_limit: 1
  anchored_start: true
  batch_tokens: 800
  learning_rate: 2.0e-4
  max_steps: 240
vqa:
  <<: *shared
  anchored_start: true
  head_lr_multiplier: 15
  batch_size: 32
  learning_rate: 1.0e-4
  max_steps: 100
  corpora: [{table: vqa.jsonl, split: train}]
  validation_sets: [{table: vqa.jsonl, split: val}]
retrieval:
  <<: *shared
  batch_size: 16
  learning_rate: 5.0e-5
  max_steps: 20
  corpora: [{table: captions.jsonl, split: train}]
  validation_sets: [{table: pool.jsonl}]
