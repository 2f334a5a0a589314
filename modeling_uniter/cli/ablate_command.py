"""Train rows of the paper's ablations, and write their table and plot. The same command again resumes."""

import argparse
from typing import Any

from ..ablation.rows import ROWS
from ..ablation.run import run_ablation


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter ablate", description=__doc__, allow_abbrev=False)
    parser.add_argument("study", metavar="STUDY", help="a study file, or `scenes` for drawn scenes")
    parser.add_argument("--output-dir", required=True, metavar="DIR")
    parser.add_argument("--rows", nargs="+", metavar="ROW", help=f"default: all that have data, of {', '.join(ROWS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N", help="default: 0 1 2")
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    return run_ablation(**vars(options))
