# The paper's objectives. The few real photos get few updates, or they would be learnt by heart.
extends: null
model: 2-judge
objectives: {itm: 2, mlm: 2, mrfr: 1, mrc_kl: 1, bind: 1}
corpora:
  - {table: boxes/captions.jsonl, regions: boxes/store, mix: {mlm: 46, itm: 12, mrc_kl: 4, bind: 11}}
  - {table: boxes/described/pretrain.jsonl, regions: boxes/store, mix: {itm: 9, mlm: 2}}
  - {table: boxes/statements.jsonl, regions: boxes/store, mix: {itm: 2}}
  - {table: photos/captions.jsonl, regions: photos/store, mix: {mlm: 8, mrfr: 4, mrc_kl: 2, bind: 2}}
  - {table: photos/described/searches.jsonl, regions: photos/store, mix: {itm: 4}}
validation_sets:
  - {table: held_out/captions.jsonl, regions: held_out/store}
freeze: [word_embeddings, truth.changes, truth.leniency, truth.joint_always]
word_mask_rate: 0.2
wra_weight: 0.1
hidden_dropout_prob: 0.0
attention_probs_dropout_prob: 0.0
batch_tokens: 1000
max_steps: 12000
learning_rate: 4.0e-4
head_lr_multiplier: 2
warmup_steps: 0.03
logging_steps: 200
save_steps: 0.05
save_total_limit: 1
