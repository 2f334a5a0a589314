# The ablation on drawn scenes. Fine-tuning is short on purpose: given long enough, every row solves these tasks.
model: text_model
regions: in_domain/store
in_domain: [{table: in_domain/pretrain.jsonl, split: train}]
# Other scenes than the tasks', whose captions name one shape and no place, as terse as alt-text.
out_of_domain: [{table: out_of_domain/referring.jsonl, split: train, regions: out_of_domain/store}]
pretrain:
  <<: &shared
    extends: null
    batch_size: 32
    warmup_steps: 0.1
    hidden_dropout_prob: 0.0
    attention_probs_dropout_prob: 0.0
    save_strategy: "no"
    disable_tqdm: true
  anchored_start: true # not the paper's, but without it ITM stays at chance for a run of this length
  batch_size: 64
  learning_rate: 2.0e-3
  max_steps: 900
vqa: &tuning
  <<: *shared
  learning_rate: 1.0e-3
  max_steps: 150
  corpora: [{table: in_domain/vqa.jsonl, split: train}]
  validation_sets: [{table: in_domain/vqa.jsonl, split: validation}]
retrieval:
  <<: *tuning
  batch_size: 16
  max_steps: 60
  corpora: [{table: in_domain/retrieval.jsonl, split: train}]
  validation_sets: [{table: in_domain/retrieval.jsonl, split: validation}]
nlvr2:
  <<: *tuning
  max_steps: 120
  corpora: [{table: in_domain/nlvr2.jsonl, split: train}]
  validation_sets: [{table: in_domain/nlvr2.jsonl, split: validation}]
referring:
  <<: *tuning
  max_steps: 50
  corpora: [{table: in_domain/referring.jsonl, split: train}]
  validation_sets: [{table: in_domain/referring.jsonl, split: validation}]
vcr-pretrain:
  <<: *shared
  learning_rate: 1.0e-3
  max_steps: 300
  corpora: [{table: in_domain/vcr.jsonl, split: train}]
vcr:
  <<: *tuning
  batch_size: 16
  max_steps: 100
  corpora: [{table: in_domain/vcr.jsonl, split: train}]
  validation_sets: [{table: in_domain/vcr.jsonl, split: validation}]
