"""Drop from a pre-training table every photo of the evaluation tables, and report the counts."""

import argparse
from typing import Any

from ..data.overlap import remove_overlap
from .options import REPEATABLE, add_column_option


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter filter", description=__doc__, allow_abbrev=False)
    parser.add_argument("data", metavar="TABLE")
    parser.add_argument("--evaluation", required=True, metavar="TABLE", **REPEATABLE)
    parser.add_argument("--output", required=True, metavar="FILE", help="the JSON Lines table to write")
    parser.add_argument(
        "--images", metavar="PHOTOS", help="the table's photos, to find near-duplicates too", **REPEATABLE
    )
    parser.add_argument("--evaluation-images", metavar="PHOTOS", help="default: those of --images", **REPEATABLE)
    parser.add_argument("--split", help="the split of TABLE to keep")
    parser.add_argument("--evaluation-split", help="the split of the evaluation tables")
    add_column_option(parser)
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    return remove_overlap(**vars(options))
