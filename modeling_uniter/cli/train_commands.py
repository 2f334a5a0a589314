"""The commands that train a model, or run a study."""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path

from transformers import TrainingArguments

from ..data.extraction import extractor_for
from ..runtime.errors import UserError
from ..runtime.options import Options
from ..tasks.registry import TASKS
from ..tasks.task import COMMON_SETTINGS
from ..training.arguments import UniterTrainingArguments
from ..training.demo import STEPS, run_demo
from ..training.run import train_model
from .parser import NameMapping, Parser, Run, flag, pop_extractor_settings

MAIN_OPTIONS = (
    *("model", "train", "validation", "validation_fraction", "columns", "regions", "images", "output_dir"),
    *("recipe", "lora", "overwrite", "max_steps", "batch_size", "learning_rate"),
)
MAIN_SETTINGS = 6  # a task lists those that matter most first
MAIN_PROBE_OPTIONS = (
    *("backbones", "backbone_size", "images", "train", "validation", "validation_fraction", "columns", "output_dir"),
    *("groups", "recipe", "head_width", "batch_size", "overwrite", "max_steps", "learning_rate", "seeds"),
)


def train_command(parser: Parser) -> Run:
    """Pre-train or fine-tune a model. A flag beats the recipe. Name the TASK before --help to see its settings."""
    parser.usage = "%(prog)s TASK --train TABLE (--regions STORE | --images PHOTOS) --output-dir DIR [options]"
    parser.shorten_help(_main_options, _settings_of_other_tasks)
    parser.add_argument("task", choices=list(TASKS), metavar="TASK", help=", ".join(TASKS))
    parser.add_argument(
        "--model", help="a UNITER checkpoint or a BERT-style text model; default: the starter, or MiniLM"
    )
    parser.add_argument("--tokenizer", metavar="NAME_OR_DIR", help="in place of the model's own")
    parser.add_argument(
        "--seeds", nargs="+", type=int, metavar="N", help="one run for each, with their mean and spread"
    )
    parser.add_split_flags()
    parser.add_reading_flags(list_cells=True)
    parser.add_region_flags()
    parser.add_argument("--recipe", metavar="NAME", help="laptop (default), base, large, or a YAML or JSON file")
    parser.add_switch("--lora", "train and save a LoRA adapter")
    parser.add_argument("--lora-rank", type=int, metavar="N", help="implies --lora; default: 16")
    parser.add_argument("--teacher", metavar="MODEL", help="a checkpoint for the same task, to distil into --model")
    parser.add_switch("--overwrite", "replace an earlier result in the output folder")

    group = parser.add_argument_group("with one of the original's JSON configs as the recipe")
    group.add_argument("--remap", action=NameMapping, metavar="THEIRS=YOURS", help="such as /txt=txt_db; repeatable")
    group.add_argument("--original-gpus", type=int, metavar="N", help="its GPU count; default: the one in its name")
    group.add_argument("--model-config", metavar="JSON", help="the model config of an unconverted --model")
    parser.add_selection_flags()
    parser.add_training_flags(
        UniterTrainingArguments,
        output_dir="where the model goes; the same command again resumes",
        max_steps="updates to train for; default: the recipe's",
        batch_size="examples in an update, over all devices",
        learning_rate="the peak rate",
    )

    group = parser.add_argument_group("task settings")
    for name, setting in (item for task in TASKS.values() for item in task.settings.items()):
        values: Options = {"nargs": "?", "const": True, "metavar": "BOOL"} if setting.kind is bool else {"metavar": "X"}
        with suppress(argparse.ArgumentError):  # tasks share settings
            group.add_argument(flag(name), help=setting.help.replace("%", "%%"), **values)
    parser.add_extractor_flags()
    return _train


def _main_options(given: argparse.Namespace) -> list[str]:
    own = [name for name in TASKS[given.task].settings if name not in COMMON_SETTINGS] if given.task else []
    return [*MAIN_OPTIONS, *own[:MAIN_SETTINGS]]


def _settings_of_other_tasks(given: argparse.Namespace) -> set[str]:
    every = {name for task in TASKS.values() for name in task.settings}
    return every.difference(TASKS[given.task].settings if given.task else every)


def _train(**options: object) -> object:
    if extractor := pop_extractor_settings(options):
        if "regions" in options:
            raise UserError("Extractor options go with --images. A store's regions are already extracted.")
        store, device = Path(str(options["output_dir"]), "regions"), "cpu" if options.get("use_cpu") else None
        options["extractor"] = extractor_for(store, extractor.pop("name", None), **extractor, device=device)
    return train_model(**options)  # type: ignore[arg-type]


def demo_command(parser: Parser) -> Run:
    """Pre-train a tiny UNITER on drawn scenes, and print its held-out recall beside chance. Nothing is downloaded."""
    parser.add_argument("--output-dir", metavar="DIR", help="keep the scenes, the store and the model here")
    parser.add_argument("--max-steps", type=int, default=STEPS, metavar="N", help="default: %(default)s")
    return _demo


def _demo(max_steps: int, output_dir: str | None = None) -> object:
    if output_dir:
        return run_demo(output_dir, max_steps)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        return {name: value for name, value in run_demo(scratch, max_steps).items() if name != "model"}


def ablate_command(parser: Parser) -> Run:
    """Train rows of the paper's ablations, and write their table and plot. The same command again resumes."""
    from ..ablation.run import run_ablation  # the studies bring libraries that training does without
    from ..ablation.study import ROWS

    parser.add_argument("study", metavar="STUDY", help="a study file, or `scenes` for drawn scenes")
    parser.add_argument("--output-dir", required=True, metavar="DIR")
    parser.add_list("--rows", "ROW", f"default: the study's own, or all that have data, of {', '.join(ROWS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N", help="default: 0 1 2")
    return run_ablation


def probe_command(parser: Parser) -> Run:
    """Compare frozen backbones by what a small head can read from their features."""
    from ..probing.run import PROBES, run_probe
    from ..probing.segmentation import INSTANCE_HEADS

    parser.usage = "%(prog)s PROBE… --backbone NAME… --images PHOTOS --train TABLE --validation TABLE --output-dir DIR"
    parser.shorten_help(lambda given: MAIN_PROBE_OPTIONS, lambda given: ())
    summary = f"{', '.join(PROBES)}. With several, PROBE=PATH gives a table or photos to one alone"
    parser.add_argument("probe", nargs="+", choices=list(PROBES), metavar="PROBE", help=summary)
    parser.add_argument(
        "--seeds", nargs="+", type=int, metavar="N", help="one head for each, with their mean and spread"
    )
    summary = "[untrained:]MODEL[:LAYER], where MODEL is a Hub name, a folder, or a file of OFA, MoCo v3 or MAE"
    parser.add_list("--backbone", "NAME", summary, dest="backbones", required=True)
    parser.add_argument("--backbone-size", type=int, metavar="N", help="side of the square that they see; default: 224")
    parser.add_list("--images", "PHOTOS", "folders or archives, unless the table has the photos or their paths")
    parser.add_split_flags(required=True)
    parser.add_reading_flags()
    parser.add_argument("--groups", metavar="JSON", help="for attributes: each group's members")
    parser.add_argument("--recipe", choices=["laptop", "paper"], help="the head's size and training; default: laptop")
    parser.add_argument("--head", choices=INSTANCE_HEADS, help="for instances; default: the recipe's")
    parser.add_argument("--head-width", type=int, metavar="N", help="for instances and parts")
    parser.add_argument("--batch-size", type=int, metavar="N", help="boxes or photos in an update, over all devices")
    parser.add_switch("--overwrite", "replace results that had other data or options")
    parser.add_training_flags(
        TrainingArguments,
        output_dir="where the heads and the report go",
        max_steps="updates to train each head for; default: the recipe's",
        learning_rate="the peak rate",
    )
    return run_probe
