"""Turn folders and tar archives of photos into a region store."""

import argparse
from dataclasses import asdict
from typing import Any

from ..data.extraction import extract_photos
from ..data.store import RegionStore
from ..processing.extractors import load_extractor
from .options import add_column_option, add_extractor_options, extractor_settings


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter extract", description=__doc__, allow_abbrev=False)
    parser.add_argument("photos", nargs="+", metavar="PHOTOS", help="folders or tar archives")
    parser.add_argument("--output-dir", required=True, metavar="STORE", help="a new store, or one to bring up to date")
    parser.add_argument("--boxes", metavar="TABLE", help="your own boxes: columns `image` and `boxes` (or `box`)")
    parser.add_argument("--shard", metavar="I/N", help="take one of N parts of the photos, for a store of its own")
    parser.add_argument("--device", help="default: cuda where there is one, else cpu")
    add_column_option(parser)
    add_extractor_options(parser)
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    extractor = load_extractor(**extractor_settings(options), device=options.device)
    report = extract_photos(
        options.photos, options.output_dir, extractor, options.boxes, options.columns, options.shard, shared=True
    )
    return {"store": options.output_dir, "photos": len(RegionStore(options.output_dir))} | asdict(report)
