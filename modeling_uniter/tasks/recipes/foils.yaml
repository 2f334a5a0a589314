# The original has no such task: `base` and `large` take the rates of its retrieval.
laptop:
  batch_size: 16
  learning_rate: 5.0e-5
  max_steps: 400
base: &base
  batch_size: 128
  learning_rate: 5.0e-5
  max_steps: 5000
large:
  <<: *base
  learning_rate: 3.0e-5
