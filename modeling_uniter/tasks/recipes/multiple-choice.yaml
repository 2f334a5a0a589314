# The original has no such task: `base` and `large` are its settings for VCR.
laptop:
  head_lr_multiplier: 10
  batch_size: 8
  learning_rate: 5.0e-5
  max_steps: 200
  warmup_steps: 0.1
  max_grad_norm: 1.0
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.0
  logging_steps: 50
  save_steps: 0.25
  save_total_limit: 2
base: &base
  batch_tokens: 80000
  micro_batches: 20
  learning_rate: 6.0e-5
  max_steps: 8000
  max_grad_norm: 0.4
  warmup_steps: 0.1
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.1
  max_train_tokens: 220
  eval_steps: 1000
  save_steps: 1000
large: *base
