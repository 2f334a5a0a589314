"""Compare frozen backbones by what a small head can read from their features."""

import argparse
from typing import Any

from transformers import TrainingArguments

from ..probing.run import PROBES, run_probe
from .options import REPEATABLE, add_column_option, add_table_options, add_training_arguments


def parse(argv: list[str]) -> argparse.Namespace:
    usage = "%(prog)s PROBE --backbone NAME… --images PHOTOS --train TABLE --validation TABLE --output-dir DIR"
    parser = argparse.ArgumentParser("uniter probe", usage, __doc__, allow_abbrev=False)
    parser.add_argument("probe", choices=list(PROBES))
    summary = "[untrained:]MODEL[:LAYER], where MODEL is a Hub name, a folder, or a file of OFA, MoCo v3 or MAE"
    parser.add_argument("--backbone", dest="backbones", required=True, metavar="NAME", help=summary, **REPEATABLE)
    parser.add_argument("--backbone-size", type=int, help="side of the square that backbones see; default: 224")
    parser.add_argument("--images", required=True, metavar="PHOTOS", help="folders or tar archives", **REPEATABLE)
    add_table_options(parser, required=True)
    add_column_option(parser)
    parser.add_argument("--groups", metavar="JSON", help="for attributes: each group's members")
    parser.add_argument("--recipe", choices=["laptop", "paper"], help="the head's size and training; default: laptop")
    parser.add_argument("--head-width", type=int, help="for instances and parts")
    parser.add_argument("--batch-size", type=int, help="boxes or photos in an update, over all devices")
    parser.add_argument("--overwrite", action="store_true", help="replace results that had other data or options")
    add_training_arguments(parser, TrainingArguments)
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    return run_probe(**{name: value for name, value in vars(options).items() if value is not None})
