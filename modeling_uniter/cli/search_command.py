"""Find the photos that fit a text, or the texts that fit a photo."""

import argparse
from typing import Any

from ..search.querying import SearchIndex
from .options import REPEATABLE


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter search", description=__doc__, allow_abbrev=False)
    parser.add_argument("index", metavar="INDEX")
    query = parser.add_mutually_exclusive_group(required=True)
    query.add_argument("--text")
    query.add_argument("--image", metavar="PHOTO", help="a file, or the key of an indexed photo")
    parser.add_argument("--top-k", type=int, default=10, metavar="K", help="hits to give; default: 10")
    parser.add_argument("--no-rerank", dest="rerank", action="store_false", help="rank by the vectors alone")
    parser.add_argument("--model", help="where the index's model is now, if it has moved")
    parser.add_argument("--html", metavar="FILE", help="also write the hits as a gallery")
    parser.add_argument("--images", metavar="PHOTOS", help="its photos, if the index came from a store", **REPEATABLE)
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> list[dict[str, Any]]:
    query = dict(vars(options))
    return SearchIndex(query.pop("index"), query.pop("model")).search(**query)
