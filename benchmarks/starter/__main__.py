"""Print the starter's table, with every rival run on the same rows.

    python -m benchmarks.starter ../shared/data work

Photos are extracted into the second folder, and only once.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from . import answering, matching, pointing, products
from .data import Data

PARTS = {
    "retrieval": matching.retrieval,
    "statements": matching.statements,
    "mirror": matching.mirror_images,
    "foils": matching.peoples_foils,
    "referring": pointing.referring,
    "vqa": answering.vqa,
    "products": products.fine_tuned,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sample", type=Path, help="the folder that holds coco/, refcoco/, flickr/ and fashion/")
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    data = Data(options.sample, options.work)
    print("| Test | Rows | Starter | Rival | Its score |\n|---|---|---|---|---|")
    for part in options.only:
        with redirect_stdout(sys.stderr):  # Trainer prints its losses, which would break the table
            lines = list(PARTS[part](data))
        for line in lines:
            print(f"| {line.test} | {line.rows} | {line.ours:.1f} | {line.rival} | {line.theirs:.1f} |", flush=True)


if __name__ == "__main__":
    main()
