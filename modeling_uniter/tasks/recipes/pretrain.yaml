# `base` and `large` are the original's runs on all four corpora; examples/paper_corpora.yaml adds its corpus ratios.
# Its batches were per GPU and its gradients summed over accumulated batches, so here
# batch = batch × GPUs × accumulation and max_grad_norm = clip / accumulation. The other recipe files do the same.
laptop:
  objectives: {itm: 6, itc: 4, mlm: 4, mrfr: 1, mrc_kl: 1}
  anchored_start: true
  linear_steps: 200
  hard_negative_rate: 0.5
  batch_tokens: 800
  learning_rate: 2.0e-4
  max_steps: 1200
  warmup_steps: 0.05
base: &base
  objectives: {itm: 3, mlm: 4, mrfr: 2, mrc_kl: 2}
  wra_weight: 0.1
  batch_tokens: 491520
  micro_batches: 48
  learning_rate: 5.0e-5
  max_steps: 200000
  warmup_steps: 0.05
  max_grad_norm: 0.8333333333333334
  eval_steps: 5000
  save_steps: 5000
large:
  <<: *base
  batch_tokens: 393216
  micro_batches: 64
  max_steps: 500000
  warmup_steps: 0.02
  max_grad_norm: 1.25
  eval_steps: 10000
  save_steps: 10000
base-indomain:
  <<: *base
  objectives: {itm: 2, mlm: 2, mrfr: 1, mrc_kl: 1}
  batch_tokens: 163840
  micro_batches: 16
  max_grad_norm: 2.5
