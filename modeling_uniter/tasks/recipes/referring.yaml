# `base` is the original's run on RefCOCO and RefCOCOg. It published none at large size, so `large` repeats it.
laptop:
  head_lr_multiplier: 10
  batch_size: 32
  learning_rate: 2.0e-4
  max_steps: 800
base: &base
  batch_size: 128
  learning_rate: 1.0e-4
  max_steps: 24000
  max_grad_norm: 2.0
  seed: 24
  eval_strategy: epoch
  metric_for_best_model: accuracy
  warmup_steps: 0.0625
large: *base
base-refcoco+:
  <<: *base
  referring_layers: 2
  learning_rate: 6.0e-5
  max_steps: 10000
  warmup_steps: 0.1
