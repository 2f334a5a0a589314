"""Copy a checkpoint with a shortlist fitted to a table of pairs. Its own weights stay as they are."""

import argparse
from typing import Any

from ..training.shortlisting import fit_shortlist
from .options import REPEATABLE, add_column_option


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter shortlist", description=__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="a pre-trained or retrieval checkpoint")
    parser.add_argument("--data", required=True, metavar="TABLE", help="rows of `image` and `text`", **REPEATABLE)
    parser.add_argument("--regions", required=True, metavar="STORE", help="stores or image databases", **REPEATABLE)
    parser.add_argument("--split", help="a dataset's split, or the value of the table's `split` column to keep")
    parser.add_argument("--output-dir", required=True, metavar="DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result in the output folder")
    add_column_option(parser)
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    return fit_shortlist(**vars(options))
