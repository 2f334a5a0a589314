# These follow the original's code. The paper also names word-region alignment: add `itm` to the objectives for that.
laptop:
  objectives: {mlm: 2, mrfr: 1, mrc_kl: 1}
  batch_tokens: 800
  learning_rate: 1.0e-4
  max_steps: 1000
base: &base
  objectives: {mlm: 2, mrfr: 1, mrc_kl: 1}
  batch_tokens: 98304
  micro_batches: 16
  learning_rate: 3.0e-5
  max_steps: 45000
  max_grad_norm: 0.0
  max_train_tokens: 220
  eval_steps: 2000
  save_steps: 2000
large:
  <<: *base
  objectives: {mlm: 10, mrfr: 1, mrc_kl: 1}
