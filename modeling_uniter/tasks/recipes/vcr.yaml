laptop:
  head_lr_multiplier: 10
  batch_size: 4
  learning_rate: 1.0e-4
  max_steps: 600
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
