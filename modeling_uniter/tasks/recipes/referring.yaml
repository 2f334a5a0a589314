# `base` is the original's run on RefCOCO and RefCOCOg. It published none at large size, so `large` repeats it.
laptop:
  head_lr_multiplier: 10
  batch_size: 32
  learning_rate: 2.0e-4
  max_steps: 800
  warmup_steps: 0.1
  max_grad_norm: 1.0
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.0
  logging_steps: 50
  save_steps: 0.25
  save_total_limit: 2
base: &base
  batch_size: 128
  learning_rate: 1.0e-4
  max_steps: 24000
  max_grad_norm: 2.0
  seed: 24
  eval_strategy: epoch
  metric_for_best_model: accuracy
  warmup_steps: 0.0625
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.1
  max_train_tokens: 60
large: *base
base-refcoco+:
  <<: *base
  referring_layers: 2
  learning_rate: 6.0e-5
  max_steps: 10000
  warmup_steps: 0.1
