"""Turn the original's image or text LMDBs, npz files or bottom-up TSV files into a region store or a table."""

import argparse
from typing import Any

from ..original.importing import import_original
from .options import add_selection_options


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter import", description=__doc__, allow_abbrev=False)
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("--output-dir", required=True, metavar="DIR", help="an unfinished import there is continued")
    parser.add_argument("--answers", metavar="FILE_OR_RUN", help="for VQA's texts: ans2label.json, or a run folder")
    parser.add_argument("--task", choices=["vqa", "entailment"], help="for texts that could be either")
    add_selection_options(parser)
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    return import_original(**vars(options))
