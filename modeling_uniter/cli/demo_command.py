"""Pre-train a tiny UNITER on drawn scenes, and print its held-out recall beside chance. Nothing is downloaded."""

import argparse
import tempfile
from typing import Any

from ..inference.demo import STEPS, run_demo


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter demo", description=__doc__, allow_abbrev=False)
    parser.add_argument("--output-dir", metavar="DIR", help="keep the scenes, the store and the model here")
    parser.add_argument("--max-steps", type=int, default=STEPS, help="default: %(default)s")
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.output_dir:
        return run_demo(options.output_dir, options.max_steps)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        return {name: value for name, value in run_demo(scratch, options.max_steps).items() if name != "model"}
