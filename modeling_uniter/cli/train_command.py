"""Pre-train or fine-tune a model. A flag beats the recipe."""

import argparse
from typing import Any

from ..fitting.starting import DEFAULT_MODEL
from ..processing.extractors import load_extractor
from ..runtime.errors import UserError
from ..tasks.registry import TASKS
from ..tasks.settings import SETTINGS, parse_switch
from ..training.arguments import UniterTrainingArguments
from ..training.recipes import ARGUMENT_TYPES, RUN_OPTIONS
from ..training.run import train_model
from .options import (
    NameMapping,
    add_column_option,
    add_extractor_options,
    add_region_options,
    add_selection_options,
    add_table_options,
    add_training_arguments,
    extractor_settings,
)

_DATA_OPTIONS = (
    *("validation", "validation_fraction", "train_split", "validation_split", "columns"),
    *("regions", "extra_regions", "images", "recipe", "remap", "original_gpus", "overwrite"),
)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "uniter train",
        usage="%(prog)s TASK --train TABLE (--regions STORE | --images PHOTOS) --output-dir DIR [options]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("task", choices=list(TASKS))
    parser.add_argument("--model", help=f"a UNITER checkpoint or a BERT-style text model; default: {DEFAULT_MODEL}")
    add_table_options(parser)
    parser.add_argument(
        "--recipe", metavar="NAME_OR_FILE", help="laptop (default), base, large, or a YAML or JSON file"
    )
    parser.add_argument("--lora", action="store_const", const=True, help="train and save a LoRA adapter")
    parser.add_argument("--lora-rank", type=int, help="implies --lora; default: 16")
    parser.add_argument("--teacher", metavar="MODEL", help="a checkpoint for the same task, to distil into --model")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result in the output folder")
    add_column_option(parser)
    add_region_options(parser)
    add_extractor_options(parser)

    group = parser.add_argument_group("with one of the original's JSON configs as the recipe")
    group.add_argument(
        "--remap", action=NameMapping, metavar="THEIRS=YOURS", help="such as /txt=data/txt_db; repeatable"
    )
    group.add_argument("--original-gpus", type=int, metavar="N", help="its GPU count; default: the one in its name")
    group.add_argument("--model-config", metavar="JSON", help="the model config of an unconverted --model")
    add_selection_options(parser)

    group = parser.add_argument_group("task settings")
    for name, setting in SETTINGS.items():
        switch: dict[str, Any] = {"nargs": "?", "const": True} if setting.parse is parse_switch else {}
        tasks = ", ".join(task.name for task in TASKS.values() if name in task.settings) or "every task"
        group.add_argument(f"--{name.replace('_', '-')}", help=f"{setting.help} ({tasks})", **switch)

    add_training_arguments(parser, UniterTrainingArguments)
    return parser.parse_args(argv)


def run(options: argparse.Namespace) -> dict[str, Any]:
    names = {*_DATA_OPTIONS, *RUN_OPTIONS, *SETTINGS, *ARGUMENT_TYPES}
    given = {name: value for name, value in vars(options).items() if name in names and value is not None}
    if extractor := extractor_settings(options):
        if options.regions:
            raise UserError("Extractor options go with --images. A store's regions are already extracted.")
        given["extractor"] = load_extractor(**extractor)
    return train_model(options.task, options.train, **given)
