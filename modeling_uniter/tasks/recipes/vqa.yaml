laptop:
  anchored_start: true
  vqa_shortcut: true
  min_answer_count: 1
  head_lr_multiplier: 15
  batch_size: 32
  learning_rate: 1.0e-4
  max_steps: 700
base: &base
  batch_tokens: 102400
  micro_batches: 20
  learning_rate: 8.0e-5
  head_lr_multiplier: 10
  max_steps: 6000
  max_grad_norm: 0.4
  eval_steps: 500
  save_steps: 500
large:
  <<: *base
  batch_tokens: 98304
  micro_batches: 32
  learning_rate: 5.0e-5
  max_steps: 5000
  max_grad_norm: 0.5
