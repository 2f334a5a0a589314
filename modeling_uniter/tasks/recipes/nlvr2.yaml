laptop:
  reasoning_head: pair-biattn
  head_lr_multiplier: 3
  batch_size: 16
  learning_rate: 1.0e-4
  max_steps: 1000
base: &base
  reasoning_head: pair-biattn
  batch_tokens: 10240
  learning_rate: 3.0e-5
  max_steps: 8000
  max_grad_norm: 2.0
  seed: 77
  eval_steps: 500
  save_steps: 500
large:
  <<: *base
  batch_tokens: 20480
  micro_batches: 4
  learning_rate: 2.0e-5
  max_steps: 5000
  max_grad_norm: 1.0
  seed: 24
