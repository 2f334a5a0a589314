"""Publish a checkpoint, adapter, export or region store on the Hub. An original checkpoint is converted first."""

import argparse
from typing import Any

from ..checkpoints.publishing import push_to_hub


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter push", description=__doc__, allow_abbrev=False)
    parser.add_argument("source", metavar="MODEL", help="a folder, or a file, archive or URL of the original's")
    parser.add_argument("repo_id", metavar="REPO", help="such as your-name/uniter-vqa")
    parser.add_argument(
        "--private", action="store_const", const=True, help="create it private, and refuse a public one"
    )
    parser.add_argument("--license", metavar="ID", help="the licence for the card, such as mit or cc-by-4.0")
    parser.add_argument("--revision", metavar="BRANCH", help="default: main")
    parser.add_argument("--commit-message", metavar="TEXT")
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    return push_to_hub(**vars(options))
