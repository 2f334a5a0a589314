"""Print the starter's table, with every rival run on the same rows.

    python -m benchmarks.starter ../shared/data work

Photos are extracted into the second folder, and only once.
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from modeling_uniter.checkpoints.starter import RESULTS
from modeling_uniter.runtime.files import read_json

from . import answering, matching, pointing, pretraining, products, searching
from .data import Data

PARTS = {
    "searches": searching.searches,
    "objectives": pretraining.objectives,
    "retrieval": matching.retrieval,
    "statements": matching.statements,
    "mirror": matching.mirror_images,
    "foils": matching.peoples_foils,
    "referring": pointing.referring,
    "other_things": pointing.other_things,
    "none": pointing.absent_things,
    "vqa": answering.vqa,
    "presence": answering.presence,
    "products": products.fine_tuned,
}
CARDS = dict.fromkeys(("searches", "retrieval", "statements", "foils"), ("pretrain", "retrieval")) | {
    "objectives": ("pretrain",)
}
CARDS |= dict.fromkeys(("referring", "other_things", "none"), ("referring",)) | dict.fromkeys(
    ("vqa", "presence"), ("vqa",)
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sample", type=Path, help="the folder that holds coco/, refcoco/, flickr/ and fashion/")
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--for-cards", action="store_true", help="also write the figures into the starter's cards")
    options = parser.parse_args()
    data = Data(options.sample, options.work)
    print("| Test | Rows | Starter | Rival | Its score |\n|---|---|---|---|---|")
    for part in options.only:
        with redirect_stdout(sys.stderr):  # Trainer prints its losses, which would break the table
            lines = list(PARTS[part](data))
        for line in lines:
            theirs = "" if line.theirs is None else f"{line.theirs:.1f}"
            print(f"| {line.test} | {line.rows} | {line.ours:.1f} | {line.rival} | {theirs} |", flush=True)
        for task in CARDS.get(part, ()) if options.for_cards else ():
            results = read_json(RESULTS) if RESULTS.exists() else {}
            figures = {
                line.test: round(line.ours, 1) for line in lines if not line.test.startswith(("Of them", "The "))
            }
            RESULTS.write_text(json.dumps(results | {task: results.get(task, {}) | figures}, indent=2) + "\n", "utf-8")


if __name__ == "__main__":
    main()
