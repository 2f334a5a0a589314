"""What each addition to the paper's recipe buys in retrieval, on photos set aside from the training split.

    python benchmarks/additions.py TABLE STORE FOLDER [--max-steps 300]

Each run adds one thing to the one before. Its joint score ranks all pairs of a small pool. The last run's shortlist is
then scored on every photo set aside, beside the linear baseline.
"""

import argparse
import json
import random
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from linear_baseline import linear_baseline

from modeling_uniter import evaluate_model, load_examples, train_model
from modeling_uniter.checkpoints.starter import TEXT_MODEL
from modeling_uniter.data.table_files import write_records

ASIDE, POOL = 308, 100
ADDITIONS: dict[str, dict[str, Any]] = {
    "paper": {
        "objectives": "itm=2,mlm=2,mrfr=1,mrc_kl=1",
        "anchored_start": False,
        "linear_steps": 0,
        "hard_negative_rate": 0,
    },
    "anchored_start": {"anchored_start": True},
    "itc": {"objectives": "itm=6,itc=4,mlm=4,mrfr=1,mrc_kl=1"},
    "hard_negatives": {"linear_steps": 200, "hard_negative_rate": 0.5},
}


def write_tables(table: str, folder: Path) -> tuple[Path, Path]:
    """The training rows split into `fit` and `aside`, and the pool: some of the latter with one caption each."""
    examples = load_examples("retrieval", table, split="train")
    rows = list(zip(examples.values("image"), examples.values("text"), strict=True))
    aside, captions = random.Random(0).sample(examples.keys.to_pylist(), ASIDE), dict(rows)
    pairs, pool = folder / "pairs.jsonl", folder / "pool.jsonl"
    write_records([{"image": k, "text": t, "split": "aside" if k in aside else "fit"} for k, t in rows], pairs)
    write_records([{"image": key, "text": captions[key]} for key in aside[:POOL]], pool)
    return pairs, pool


def main(table: str, store: str, folder: Path, max_steps: int) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    pairs, pool = write_tables(table, folder)
    options: dict[str, Any] = {"model": TEXT_MODEL, "max_steps": max_steps, "save_strategy": "no", "disable_tqdm": True}
    joint = {}
    for name, addition in ADDITIONS.items():
        options |= addition
        train_model("pretrain", pairs, train_split="fit", regions=store, output_dir=folder / name, **options)
        joint[name] = evaluate_model(folder / name, pool, regions=store, task="retrieval", all_pairs=True)
    return {
        "joint_score": joint,
        "shortlist": evaluate_model(folder / name, pairs, split="aside", regions=store, task="retrieval"),
        "linear_baseline": linear_baseline(str(pairs), store, "fit", "aside", seeds=[0]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("store")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--max-steps", type=int, default=300)
    with redirect_stdout(sys.stderr):  # Trainer prints its log
        result = main(**vars(parser.parse_args()))
    print(json.dumps(result, indent=2))
