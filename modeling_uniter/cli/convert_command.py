"""Write a checkpoint of the original release, VILLA or MMF as an ordinary one."""

import argparse
from typing import Any

from ..checkpoints.converting import convert_checkpoint
from ..original.conversion import CASED_TOKENIZER


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter convert", description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a file, a run folder, a tar archive or a URL")
    parser.add_argument("--output-dir", required=True, metavar="DIR")
    parser.add_argument(
        "--config", metavar="JSON", help="the original's model config; not needed at base or large size"
    )
    parser.add_argument("--answers", metavar="FILE", help="VQA's ans2label.json; default: the run folder's")
    parser.add_argument("--tokenizer", default=CASED_TOKENIZER, metavar="NAME_OR_DIR", help="default: %(default)s")
    parser.add_argument("--weights", metavar="NAME_OR_FILE", help="the bottom-up detector to read photos with")
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    return convert_checkpoint(**vars(options))
