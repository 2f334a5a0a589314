"""Short, equal runs of UNITER on each backbone's features of the annotated boxes, which `uniter probe objects` left.

python benchmarks/backbones.py TABLES PROBES WORK
"""

import json
import sys
from pathlib import Path

from modeling_uniter import evaluate_model, train_model

RUNS = {
    "retrieval": ("few_captions", "mean_recall", {"max_steps": 30}),
    "referring": ("few_generated_referring", "accuracy", {"max_steps": 80}),
}


def scores(tables: Path, store: Path, work: Path) -> dict[str, float]:
    found = {}
    for task, (name, metric, options) in RUNS.items():
        table, run = tables / f"{name}.jsonl", work / task
        train_model(task, table, train_split="train", regions=store, output_dir=run, save_strategy="no", **options)
        found[task] = evaluate_model(run, table, split="val", regions=store)[metric]
    return found


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    tables, probes, work = map(Path, sys.argv[1:])
    stores = {store.parent.name: store for store in sorted(probes.glob("objects/*/features-*"))}
    print(json.dumps({name: scores(tables, store, work / name) for name, store in stores.items()}, indent=2))
