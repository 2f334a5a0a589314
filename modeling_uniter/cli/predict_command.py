"""Predict for a table, or for one photo and sentence."""

import argparse
from pathlib import Path
from typing import Any

from ..inference.tables import predict
from ..processing.photo import load_photo
from ..runtime.errors import UserError
from ..tasks.registry import get_task
from .options import add_inference_options, inference_arguments, model_for


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniter predict", description=__doc__, allow_abbrev=False)
    add_inference_options(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", action="extend", nargs="+", metavar="TABLE")
    source.add_argument(
        "--image", action="extend", nargs="+", metavar="PHOTO", help="a photo (two for nlvr2), or its key in --regions"
    )
    parser.add_argument("--text", help="the sentence that goes with --image")
    parser.add_argument("--choices", nargs="+", help="with --image: the answers to choose from")
    parser.add_argument("--rationales", nargs="+", help="with --image: the rationales to choose from")
    parser.add_argument("--output", metavar="FILE", help="write the task's submission format; .jsonl keeps the records")
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> Any:
    if options.data and (options.text or options.choices or options.rationales):
        raise UserError("--text, --choices and --rationales go with --image, not with --data.")
    data = options.data or [_one_row(options)]
    model = model_for(options)
    if options.image:
        _require_flags(data[0], model[0].task)
    records = predict(model, data, output=options.output, **inference_arguments(options))
    if options.output:
        return {"output": options.output, "predictions": len(records)}
    return (
        records if options.data else {name: value for name, value in records[0].items() if name not in ("id", "image")}
    )


def _one_row(options: argparse.Namespace) -> dict[str, Any]:
    photos = options.image if options.regions or options.images else list(map(_readable_photo, options.image))
    row = {"image": photos[0]} if len(photos) == 1 else {"images": photos}
    return row | {name: getattr(options, name) for name in ("text", "choices", "rationales") if getattr(options, name)}


def _readable_photo(path: str) -> bytes:
    load_photo(path)  # fails here, by its name, if it is no picture
    return Path(path).read_bytes()


def _require_flags(row: dict[str, Any], task: str) -> None:
    flags = {"image": "one --image", "images": "two photos after --image"}
    for column in get_task(task).columns:
        if column.required and column.name not in row:
            raise UserError(f"A {task} model needs {flags.get(column.name, f'--{column.name}')}.")
