"""Write a checkpoint as ONNX. `predict`, `evaluate` and the pipelines take the result like any other model."""

import argparse
from typing import Any

from ..inference.export import export_model
from ..tasks.registry import TASKS


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter export", description=__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="a checkpoint or LoRA adapter: a folder or a Hub name")
    parser.add_argument("--output-dir", required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--int8", action="store_true", help="quantise the encoder: smaller, and less exact")
    parser.add_argument("--task", choices=list(TASKS), help="default: the checkpoint's own")
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    return export_model(**vars(options))
