# The original has no such task: `base` and `large` are its settings for entailment.
laptop:
  head_lr_multiplier: 10
  batch_size: 32
  learning_rate: 1.0e-4
  max_steps: 600
  warmup_steps: 0.1
  max_grad_norm: 1.0
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.0
  logging_steps: 50
  save_steps: 0.25
  save_total_limit: 2
base: &base
  batch_tokens: 32768
  micro_batches: 8
  learning_rate: 8.0e-5
  max_steps: 4000
  max_grad_norm: 0.5
  warmup_steps: 0.1
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.1
  max_train_tokens: 60
  eval_steps: 500
  save_steps: 500
large:
  <<: *base
  learning_rate: 3.0e-5
  max_grad_norm: 1.0
