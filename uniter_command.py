"""The `uniter` entry point. It stands beside the package so that `--help` need not wait for Transformers to load."""

import argparse
import importlib
import json
import logging
import os
import sys
from collections.abc import Sequence

COMMANDS = {
    "demo": "pre-train on drawn scenes and score retrieval, with no download",
    "extract": "turn photos into a region store",
    "train": "pre-train or fine-tune a model",
    "evaluate": "score a model on a table",
    "predict": "predict for a table, or for one photo and sentence",
    "explain": "show which regions go with which words, as a page or a picture",
    "index": "make a search index of photos and texts, or add to one",
    "search": "find photos by a text, or texts by a photo",
    "shortlist": "fit a shortlist to a checkpoint that has none",
    "ablate": "run rows of the paper's ablations through to a table and a plot",
    "probe": "compare frozen vision backbones: semantics against localization",
    "export": "write a model as ONNX",
    "push": "publish a model or a region store on the Hub",
    "filter": "drop evaluation photos from a pre-training table",
    "convert": "convert a checkpoint of the original release, VILLA or MMF",
    "import": "import the original's databases, npz files or bottom-up TSV files",
}
JOINING = (
    "extract",
    "evaluate",
    "predict",
    "index",
    "shortlist",
    "ablate",
    "probe",
)  # a launch; `train` does by its arguments


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="uniter",
        description="UNITER: one Transformer over a sentence's words and a photo's regions.",
        epilog="`uniter COMMAND --help` lists a command's options. Set UNITER_DEBUG=1 to see tracebacks.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1] or ["--help"]).command

    logging.basicConfig(format="%(message)s")
    logging.getLogger("modeling_uniter").setLevel(logging.INFO)
    from modeling_uniter.runtime.errors import MISTAKES

    try:
        module = importlib.import_module(f"modeling_uniter.cli.{command}_command")
        options = module.parse(argv[1:])
        from modeling_uniter.cli.running import run_command

        speaks, result = run_command(module.run, options, joins=command in JOINING)
    except KeyboardInterrupt:
        print(f"uniter {command}: interrupted", file=sys.stderr)
        return 130
    except MISTAKES as error:
        if os.environ.get("UNITER_DEBUG"):
            raise
        print(f"uniter {command}: error: {error}", file=sys.stderr)
        return 1
    if speaks:
        print(json.dumps(result, indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
