# The paper's pre-training on four corpora. Paths start from this file's folder.
# The corpora hold photos that the downstream tasks are scored on, so filter each of them first:
#   for corpus in coco vg cc sbu; do
#     uniter filter tables/$corpus.jsonl --output tables/${corpus}_clean.jsonl --evaluation-split val,test \
#       --evaluation tables/coco.jsonl tables/flickr.jsonl tables/refcoco.jsonl tables/refcoco+.jsonl tables/refcocog.jsonl
#   done
#   uniter train pretrain --recipe paper_corpora.yaml --output-dir runs/uniter-base
extends: base
model: google-bert/bert-base-cased
corpora:
  - {name: coco, table: tables/coco_clean.jsonl, regions: stores/coco, split: train, ratio: 2}
  - {name: vg, table: tables/vg_clean.jsonl, regions: stores/vg, ratio: 3}
  - {name: cc, table: tables/cc_clean.jsonl, regions: stores/cc, ratio: 3}
  - {name: sbu, table: tables/sbu_clean.jsonl, regions: stores/sbu, ratio: 2}
validation_sets:
  - {name: coco, table: tables/coco.jsonl, regions: stores/coco, split: val}
