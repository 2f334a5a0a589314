"""Options that several commands share."""

import argparse
from dataclasses import fields
from typing import Any

from transformers import HfArgumentParser

from ..inference.opening import on_device
from ..original.region_records import Selection
from ..processing.extractors import EXTRACTORS
from ..runtime.errors import UserError
from ..tasks.registry import TASKS
from ..tasks.task import EVALUATION_TOKENS
from ..training.inputs import open_regions

REPEATABLE: dict[str, Any] = {"action": "extend", "nargs": "+"}
_EXTRACTOR_SETTINGS: dict[str, tuple[type, str]] = {
    "backbone": (str, "vision model whose patches are pooled: [untrained:]MODEL[:LAYER]"),
    "backbone_revision": (str, "its Hub revision; the newest by default"),
    "backbone_size": (int, "side of the square that the backbone sees"),
    "detector": (str, "Transformers object detector"),
    "detector_revision": (str, "its Hub revision; the newest by default"),
    "detector_size": (int, "short side of the photo that the detector sees"),
    "threshold": (float, "confidence that a box must exceed"),
    "min_boxes": (int, "fewest detected boxes"),
    "max_boxes": (int, "most detected boxes"),
    "weights": (str, "the bottom-up detector: a Hub name or a file"),
    "weights_revision": (str, "its Hub revision; the newest by default"),
    "preset": (str, "resizing and region selection: uniter or lxmert"),
    "longest_side": (int, "most pixels of the long side that the detector sees"),
    "proposals": (int, "most boxes that the detector considers"),
    "cells": (int, "cells along each side of the photo"),
    "patch_size": (int, "side of the square that a cell is reduced to"),
}


class NameMapping(argparse.Action):
    """A repeatable NAME=OTHER option, collected in a dictionary."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, option: str | None = None) -> None:
        name, _, other = value.partition("=")
        if not name or not other:
            parser.error(f"{option} takes {self.metavar}, not '{value}'")
        setattr(namespace, self.dest, {**(getattr(namespace, self.dest) or {}), name: other})


def add_column_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        dest="columns",
        action=NameMapping,
        default={},
        metavar="OURS=YOURS",
        help="read a column under another name, such as text=caption; repeatable",
    )


def add_extractor_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("extractor")
    group.add_argument("--extractor", choices=list(EXTRACTORS), help="default: detr")
    for name, (kind, summary) in _EXTRACTOR_SETTINGS.items():
        users = [
            key if field.default is None else f"{key}: {field.default}"
            for key, extractor in EXTRACTORS.items()
            for field in fields(extractor)
            if field.name == name
        ]
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, help=f"{summary} ({'; '.join(users)})")


def extractor_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The extractor options that the user gave, as arguments of `load_extractor`."""
    implied = "bottom-up" if options.weights or options.preset else None
    given = {"name": options.extractor or implied} | {name: getattr(options, name) for name in _EXTRACTOR_SETTINGS}
    return {name: value for name, value in given.items() if value is not None}


def add_region_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("regions")
    group.add_argument("--regions", metavar="STORE", help="region stores or image databases; they unite", **REPEATABLE)
    group.add_argument("--images", metavar="PHOTOS", help="folders or tar archives to extract first", **REPEATABLE)
    group.add_argument("--extra-regions", metavar="STORE", help="regions to append to each photo's", **REPEATABLE)


def add_selection_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("regions to take from the original's image databases and npz files")
    group.add_argument("--conf-th", type=float, help="confidence that a box must exceed, or -1 (default: 0.2)")
    group.add_argument("--min-bb", type=int, help="fewest boxes (default: 10)")
    group.add_argument("--max-bb", type=int, help="most boxes (default: 100)")
    group.add_argument("--num-bb", type=int, help="with --conf-th -1, this many boxes (default: 36)")


def add_weights_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", help="the bottom-up detector: a Hub name or a file")


def add_inference_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint, adapter or export: a folder or a Hub name")
    parser.add_argument("--task", choices=list(TASKS), help="default: the checkpoint's own")
    parser.add_argument("--split", help="a dataset's split, or the value of the table's `split` column to keep")
    parser.add_argument("--batch-tokens", type=int, default=EVALUATION_TOKENS, help="padded tokens in a batch")
    parser.add_argument("--max-regions", type=int, metavar="N", help="use only each photo's first N detected regions")
    parser.add_argument("--bf16", action="store_true", help="compute in bfloat16: faster on hardware that has it")
    add_column_option(parser)
    add_weights_option(parser)
    add_region_options(parser)
    add_selection_options(parser)


def inference_arguments(options: argparse.Namespace) -> dict[str, Any]:
    names = ("images", "split", "columns", "batch_tokens", "max_regions", "bf16")
    arguments = {name: getattr(options, name) for name in names}
    selection = Selection.from_options(vars(options))
    return arguments | {name: open_regions(getattr(options, name), selection) for name in ("regions", "extra_regions")}


def model_for(options: argparse.Namespace) -> tuple[Any, Any]:
    model, processor = on_device(options.model, options.task)
    if options.weights:
        if processor.extractor is None or processor.extractor["name"] != "bottom-up":
            raise UserError("--weights applies to checkpoints that use the bottom-up extractor.")
        processor.extractor = processor.extractor | {"weights": options.weights, "weights_revision": None}
    return model, processor


def add_table_options(parser: argparse.ArgumentParser, required: bool = False) -> None:
    parser.add_argument(
        "--train", required=required, action="extend", nargs="+", metavar="TABLE", help="training tables; they unite"
    )
    parser.add_argument("--validation", action="extend", nargs="+", metavar="TABLE")
    parser.add_argument("--validation-fraction", type=float, metavar="F", help="share of photos to set aside instead")
    parser.add_argument("--train-split", help="a dataset's split, or the value of the `split` column to keep")
    parser.add_argument("--validation-split", help="the same for validation; without --validation, taken from --train")


def add_training_arguments(parser: argparse.ArgumentParser, kind: type) -> None:
    group = parser.add_argument_group("training arguments")
    for action in HfArgumentParser(kind, add_help=False)._actions:
        # Without defaults, only the flags that were given override the recipe.
        action.default, action.required = argparse.SUPPRESS, action.dest == "output_dir"
        group._add_action(action)
