# The paper's pre-training on four corpora. Paths start from this file's folder.
#   uniter train pretrain --recipe examples/paper_corpora.yaml --output-dir runs/uniter-base
extends: base
model: google-bert/bert-base-cased
corpora:
  - {name: coco, table: tables/coco.jsonl, regions: stores/coco, split: train, ratio: 2}
  - {name: vg, table: tables/vg.jsonl, regions: stores/vg, ratio: 3}
  - {name: cc, table: tables/cc.jsonl, regions: stores/cc, ratio: 3}
  - {name: sbu, table: tables/sbu.jsonl, regions: stores/sbu, ratio: 2}
validation_sets:
  - {name: coco, table: tables/coco.jsonl, regions: stores/coco, split: val}
