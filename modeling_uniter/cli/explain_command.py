"""Show the transport plan and the attention between a sentence's words and a photo's regions."""

import argparse
from typing import Any

from ..inference.explanation import explain
from .options import REPEATABLE, add_weights_option, model_for


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter explain", description=__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="a checkpoint or LoRA adapter of any task")
    parser.add_argument("--image", required=True, metavar="PHOTO")
    parser.add_argument("--text", required=True)
    parser.add_argument("--output", required=True, metavar="FILE", help="a page (.html) or a picture (.png)")
    parser.add_argument("--layer", type=int, metavar="N", help="show this layer's attention, from 1; default: the mean")
    parser.add_argument("--head", type=int, metavar="N", help="the same for a head")
    parser.add_argument("--regions", metavar="STORE", help="take the photo's regions from here", **REPEATABLE)
    add_weights_option(parser)
    parser.set_defaults(task=None)
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    choices = {name: getattr(options, name) for name in ("output", "regions", "layer", "head")}
    found = explain(model_for(options), options.image, options.text, **choices)
    words = [
        {"word": word, "region": found.region_names[best], "box": [round(edge) for edge in found.boxes[best].tolist()]}
        for word, best in zip(found.words, found.plan.argmax(1).tolist(), strict=True)
    ]
    return {"output": options.output, "words": words}
