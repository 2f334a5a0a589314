"""The `uniter` entry point. It stands beside the package so that `--help` need not wait for Transformers to load."""

import argparse
import gc
import logging
import os
import sys
from collections.abc import Sequence

COMMANDS = {  # each is a function NAME_command in `modeling_uniter.cli.commands`
    "demo": "pre-train on drawn scenes and score retrieval, with no download",
    "extract": "turn photos into a region store",
    "describe": "write rule-made sentences about the regions of photos",
    "train": "pre-train or fine-tune a model",
    "evaluate": "score a model on a table",
    "predict": "predict for a table, or for one photo and sentence",
    "explain": "show which regions go with which words, as a page or a picture",
    "index": "make a search index of photos and texts, or add to one",
    "search": "find photos by a text or a photo, or texts by a photo",
    "serve": "serve indexes and models as a page and an HTTP interface",
    "shortlist": "fit a shortlist to a checkpoint that has none",
    "ablate": "run rows of the paper's ablations through to a table and a plot",
    "probe": "compare frozen vision backbones: semantics against localization",
    "export": "write a model as ONNX",
    "push": "publish a model or a region store on the Hub",
    "filter": "drop evaluation photos from a pre-training table",
    "convert": "convert a checkpoint of the original release, VILLA or MMF",
    "import": "import the original's databases, npz files or bottom-up TSV files",
}


def main(argv: Sequence[str] | None = None) -> int:
    is_own_process = argv is None
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="uniter",
        description="UNITER: one Transformer over a sentence's words and a photo's regions.",
        epilog="`uniter COMMAND --help` lists a command's options. Set UNITER_DEBUG=1 to see tracebacks.",
    )
    listed = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        listed.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1] or ["--help"]).command

    logging.basicConfig(format="%(message)s")
    logging.getLogger("modeling_uniter").setLevel(logging.INFO)
    mistakes: tuple[type[Exception], ...] = ()  # until the package is loaded, which Ctrl-C may interrupt
    try:
        if is_own_process:  # the imports leave a million objects and no garbage
            gc.disable()
        if command == "search" and "modeling_uniter" not in sys.modules:
            os.environ["UNITER_DEFERS_REGISTERING"] = "1"  # the package takes it out again
        from modeling_uniter.cli import commands
        from modeling_uniter.cli.parser import Parser, run_command
        from modeling_uniter.runtime.errors import MISTAKES

        mistakes = MISTAKES
        flags = Parser(command, getattr(commands, f"{command}_command"))
        if is_own_process:
            gc.freeze()
            gc.enable()
        run_command(flags, argv[1:])
    except KeyboardInterrupt:
        print(f"uniter {command}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`, whose reader has all that it wants
        return 141
    except mistakes as error:
        if os.environ.get("UNITER_DEBUG"):
            raise
        print(f"uniter {command}: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
