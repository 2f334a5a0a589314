# The original has no such task: `base` and `large` are its settings for VCR.
laptop:
  head_lr_multiplier: 10
  batch_size: 8
  learning_rate: 5.0e-5
  max_steps: 200
base: &base
  batch_tokens: 80000
  micro_batches: 20
  learning_rate: 6.0e-5
  max_steps: 8000
  max_grad_norm: 0.4
  max_train_tokens: 220
  eval_steps: 1000
  save_steps: 1000
large: *base
