"""Make a search index of photos and a table's texts, or add to one."""

import argparse
from typing import Any

from ..search.indexing import build_index
from .options import REPEATABLE, add_column_option


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter index", description=__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="a pre-trained or retrieval checkpoint")
    parser.add_argument("--regions", metavar="STORE", help="region stores or image databases", **REPEATABLE)
    parser.add_argument("--images", metavar="PHOTOS", help="folders or tar archives to extract", **REPEATABLE)
    parser.add_argument("--data", metavar="TABLE", help="rows with `image`, and any `text` and fields", **REPEATABLE)
    parser.add_argument("--split", help="index only the rows and photos of this split of --data")
    parser.add_argument("--output-dir", required=True, metavar="INDEX", help="a new index, or one to add to")
    add_column_option(parser)
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    index = build_index(**vars(options))
    return {"index": options.output_dir, "photos": index.num_photos, "texts": index.num_texts}
