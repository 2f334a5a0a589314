# What each task's recipes start from: its `laptop` from the first, and all its others from the second.
laptop:
  warmup_steps: 0.1
  max_grad_norm: 1.0
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.0
  logging_steps: 50
  save_steps: 0.25
  save_total_limit: 2
paper:
  warmup_steps: 0.1
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.1
  max_train_tokens: 60
