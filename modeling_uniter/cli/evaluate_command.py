"""Score a model on a table. Metrics are in percent."""

import argparse
from typing import Any

from ..inference.tables import evaluate_model
from ..tasks.settings import SETTINGS
from .options import add_inference_options, inference_arguments, model_for


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter evaluate", description=__doc__, allow_abbrev=False)
    add_inference_options(parser)
    parser.add_argument("--data", required=True, action="extend", nargs="+", metavar="TABLE")
    parser.add_argument("--shuffle-images", action="store_true", help="give every example another photo, as a control")
    parser.add_argument("--objectives", help=f"for a pre-trained model: {SETTINGS['objectives'].help}")
    parser.add_argument("--all-pairs", action="store_true", help="retrieval: score every pair jointly, as in the paper")
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    settings = {name: value for name in ("objectives", "all_pairs") if (value := getattr(options, name))}
    arguments = inference_arguments(options) | settings
    return evaluate_model(model_for(options), options.data, shuffle_images=options.shuffle_images, **arguments)
