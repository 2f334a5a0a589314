# The original has no such task: `base` and `large` are its settings for entailment.
laptop:
  head_lr_multiplier: 10
  batch_size: 32
  learning_rate: 1.0e-4
  max_steps: 600
base: &base
  batch_tokens: 32768
  micro_batches: 8
  learning_rate: 8.0e-5
  max_steps: 4000
  max_grad_norm: 0.5
  eval_steps: 500
  save_steps: 500
large:
  <<: *base
  learning_rate: 3.0e-5
  max_grad_norm: 1.0
