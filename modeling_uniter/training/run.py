"""`uniter train` as a function."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import set_seed

from ..checkpoints.loading import Checkpoint, load_model, read_checkpoint
from ..checkpoints.publishing import push_to_hub
from ..data.combined import require_same_features
from ..data.examples import Examples
from ..data.holdout import held_out_photos
from ..data.tables import Table
from ..fitting.starting import DEFAULT_MODEL, start_model
from ..original.region_records import Selection
from ..processing.extractor_base import Extractor, require_same_extractor
from ..processing.extractors import load_extractor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.processes import on_main
from ..tasks.collator import Collator
from ..tasks.registry import checked_settings, get_collator, get_task
from ..tasks.settings import SETTINGS, parse_setting
from ..tasks.task import label_names
from ..tasks.vqa import read_answer_list
from .arguments import UniterTrainingArguments
from .finishing import Finish, run_to_the_end
from .inputs import PhotoExtraction, as_tables, open_regions, read_examples
from .output_folder import RunFolder, check_output, identity_of
from .recipes import ARGUMENT_TYPES, checked_options, override, read_recipe
from .shortlisting import ShortlistFit
from .stream import Corpus
from .trainer import UniterTrainer

logger = logging.getLogger(__name__)

LORA_LEARNING_RATE = 1e-3
EVALUATIONS_FOR_BEST = 0.1  # as a share of the run
FEWEST_LOGS = 10
_INPUT_OPTIONS = ("model", "model_config", "teacher", "corpora", "validation_sets")  # known by content, not by path


@dataclass
class _DataSet:
    """One entry of a recipe's `corpora` or `validation_sets`, or the same from the arguments."""

    table: Any
    regions: Any = None
    extra_regions: Any = None
    split: str | None = None
    columns: Mapping[str, str] | None = None
    name: str | None = None
    mix: Any = None
    ratio: float = 1.0
    tables: list[Table] = field(init=False)
    examples: Examples = field(init=False)


def train_model(
    task: str,
    train: Any = None,
    *,
    output_dir: PathLike,
    validation: Any = None,
    validation_fraction: float | None = None,
    regions: Any = None,
    extra_regions: Any = None,
    images: Any = None,
    extractor: str | Extractor | None = None,
    train_split: str | None = None,
    validation_split: str | None = None,
    columns: Mapping[str, str] | None = None,
    recipe: PathLike | Mapping[str, Any] | None = None,
    remap: Mapping[str, str] | None = None,
    original_gpus: int | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train, save the model in `output_dir`, and return the training and validation figures.

    Calling it again goes on from the last saved state or, if the run is finished, returns its figures.

    The data arguments are those of `load_examples`. `options` beat the recipe's: `model`, `teacher`, `lora`,
    `lora_rank`, the task's settings, and the fields of `UniterTrainingArguments`. With one of the original's JSON
    configs as the recipe, `remap` maps its folders to yours, and `original_gpus` is the GPU count, if its name does
    not give that.
    """
    entry = get_task(task)
    options = checked_options(options, "train_model")
    if options.get("lora_rank") is not None:
        options.setdefault("lora", True)
    from_recipe = read_recipe(task, recipe, remap, original_gpus)
    if options.get("lora") and not isinstance(recipe, Mapping) and not Path(recipe or "").is_file():
        from_recipe |= {"learning_rate": LORA_LEARNING_RATE, "head_lr_multiplier": 1.0}
    plan = override(from_recipe, options)
    settings = checked_settings(entry, {name: value for name, value in plan.items() if name in SETTINGS})

    if validation is None and validation_split is not None:
        validation = train
    shared = {"regions": regions, "extra_regions": extra_regions, "columns": columns}
    corpora = _data_sets(plan.get("corpora"), train, train_split, shared)
    held_out = _data_sets(plan.get("validation_sets"), validation, validation_split, shared)
    if not corpora:
        raise UserError("Give a table to train on with --train, or a recipe that lists `corpora`.")
    if held_out and validation_fraction is not None:
        raise UserError("Give --validation or --validation-fraction, not both.")
    if images and regions:
        raise UserError("Give --regions or --images, not both.")
    args = _arguments(plan, options, output_dir, has_validation=bool(held_out or validation_fraction))
    start_name = plan.get("model", DEFAULT_MODEL)
    check_output(Path(output_dir), True, plan.get("lora") and start_name)
    shaping = {name: value for name, value in (plan | settings).items() if name not in _INPUT_OPTIONS}
    shaping |= {"validation_fraction": validation_fraction, "the batch": args.batch_tokens or args.examples_per_update}
    folder = RunFolder(Path(output_dir), identity_of(shaping), overwrite, _resume_option(args.resume_from_checkpoint))
    on_main(folder.stored_result)  # other options are refused before any data is read

    start = cache(lambda: read_checkpoint(start_name, plan.get("model_config")))

    teacher = load_model(plan["teacher"], task) if "teacher" in plan else None
    if teacher and "answers" in entry.settings and start().config.task != task:
        settings.setdefault("answers", label_names(teacher[0].config))

    def answers() -> list[str] | None:
        if "answers" in settings:
            return read_answer_list(settings["answers"])
        return label_names(start().config) if start().config.task == task else None

    for role, data_sets in (("train", corpora), ("validation", held_out)):
        for data in data_sets:
            data.tables = as_tables(data.table, data.split, data.columns, role)
            data.examples = read_examples(task, data.tables, answers)
            entry.require_targets(data.examples)
    _extract_photos([*corpora, *held_out], images, extractor, start(), Path(output_dir) / "regions")
    _attach_regions([*corpora, *held_out], Selection.from_options(plan))
    inputs = {
        "the training data": [(data.examples.digest(), data.mix, data.ratio) for data in corpora],
        "the validation data": [(data.examples.digest(), data.name) for data in held_out],
        "the starting model": start().digest(),
        "the teacher": teacher and teacher[0].start_digest,
    }
    folder.inputs = identity_of(inputs)
    if result := on_main(folder.stored_result):
        logger.info("%s already holds this run, finished. To train it again, add --overwrite.", output_dir)
        if args.push_to_hub:
            name = args.hub_model_id or Path(output_dir).absolute().name
            on_main(lambda: push_to_hub(output_dir, name, private=args.hub_private_repo, token=args.hub_token))
        return result

    parts = {data.name or f"set{place + 1}": data.examples for place, data in enumerate(held_out)}
    whole = [data.examples for data in corpora]
    if validation_fraction is not None:
        for place, (data, aside) in enumerate(zip(corpora, held_out_photos(whole, validation_fraction), strict=True)):
            data.examples, parts[data.name or f"set{place + 1}"] = data.examples.split_at(aside)

    set_seed(args.seed)
    model, processor = start_model(
        whole if entry.labels_are_closed else [c.examples for c in corpora], start(), **settings
    )
    collator = get_collator(task, processor, model.config, **settings)
    parts_to_train = [_short_enough(data.examples, collator, settings.get("max_train_tokens")) for data in corpora]
    contrasts = any("itc" in collator.mix(data.examples, data.mix) for data in corpora)
    finish: Finish | None = None
    if settings.get("linear_steps") or (contrasts and "linear_steps" in entry.settings):
        shortlist = ShortlistFit(model.to(args.device), collator, parts_to_train, settings.get("linear_steps", 0))
        parts_to_train = shortlist.kept
        finish = partial(shortlist.finish, with_encoder=contrasts or bool(start().config.encoder_weight))
    start.cache_clear()
    if plan.get("lora"):
        from ..checkpoints.adapters import add_lora

        model = add_lora(model, **({"rank": plan["lora_rank"]} if "lora_rank" in plan else {}))
    train_sets = [Corpus(part, data.mix, data.ratio) for part, data in zip(parts_to_train, corpora, strict=True)]
    eval_sets = parts if len(parts) > 1 else next(iter(parts.values()), None)
    trainer = UniterTrainer(model, args, collator, train_sets, eval_sets, processor, teacher=teacher)
    trainer.settings = settings
    batch = f"{args.batch_tokens} tokens" if args.batch_tokens else f"{args.examples_per_update} examples"
    parts_note = f", in {args.parts_per_update} parts" if args.parts_per_update > 1 else ""
    logger.info("Training for %d updates. Effective batch: %s%s.", args.max_steps, batch, parts_note)
    return run_to_the_end(trainer, folder, finish)


def _resume_option(value: Any) -> str | bool | None:
    switches = {"true": True, "false": None, "none": None, "": None}
    return switches.get(str(value).lower(), str(value))


def _data_sets(listed: Any, table: Any, split: str | None, shared: dict[str, Any]) -> list[_DataSet]:
    if table is not None:  # the argument beats the recipe
        return [_DataSet(table, split=split, **shared)]
    data_sets = []
    for place, entry in enumerate(listed or [], 1):
        try:
            data = _DataSet(**(shared | entry))
            data.mix, data.ratio = data.mix and parse_setting("objectives", data.mix), float(data.ratio)
        except TypeError:
            raise UserError(
                f"Entry {place} of the recipe's data sets must have `table`, and may have `regions`, `extra_regions`, "
                f"`split`, `columns`, `name`, `mix` and `ratio`. It is {entry!r:.200}."
            ) from None
        data_sets.append(data)
    return data_sets


def _arguments(
    plan: Mapping[str, Any], given: Mapping[str, Any], output_dir: PathLike, has_validation: bool
) -> UniterTrainingArguments:
    values = {name: value for name, value in plan.items() if name in ARGUMENT_TYPES}
    values["output_dir"] = str(output_dir)
    if not values.get("fp16") and not values.get("use_cpu") and torch.cuda.is_available():
        values.setdefault("bf16", torch.cuda.is_bf16_supported(including_emulation=False))
    if values.get("load_best_model_at_end"):
        values.setdefault("metric_for_best_model", "loss")  # Trainer's default; the trainer then names the real choices
    if not has_validation:
        if (
            given.get("metric_for_best_model")
            or given.get("load_best_model_at_end")
            or given.get("eval_strategy", "no") != "no"
        ):
            raise UserError("Evaluating during training needs --validation or --validation-fraction.")
        for name in ("metric_for_best_model", "load_best_model_at_end", "eval_steps", "eval_strategy"):
            values.pop(name, None)
    if metric := values.get("metric_for_best_model"):
        values.setdefault("greater_is_better", not metric.endswith(("loss", "mse", "mae")))
        values.setdefault("load_best_model_at_end", True)
        strategy = values.setdefault("eval_strategy", "steps")
        values.setdefault("save_strategy", strategy)
        if strategy == "steps" and "save_steps" not in given:
            values["save_steps"] = values.setdefault("eval_steps", EVALUATIONS_FOR_BEST)
    if "logging_steps" not in given and values.get("max_steps", 0) > 0:  # a short run has curves too
        values["logging_steps"] = min(values.get("logging_steps", 500), max(values["max_steps"] // FEWEST_LOGS, 1))
    if "eval_steps" in values:
        values.setdefault("eval_strategy", "steps")
    return UniterTrainingArguments(**values)


def _extract_photos(
    data_sets: Sequence[_DataSet], images: Any, extractor: str | Extractor | None, start: Checkpoint, store: Path
) -> None:
    def make_extractor() -> Extractor:
        if extractor is None and start.processor.extractor is not None:
            return start.processor.get_extractor()
        chosen = extractor if isinstance(extractor, Extractor) else load_extractor(extractor or "detr")
        require_same_extractor(start.processor.extractor, chosen.settings, start.name, "this run")
        return chosen

    if unextracted := [data for data in data_sets if data.regions is None]:
        extraction = PhotoExtraction(images, store, make_extractor, shared=True)
        tables = [table for data in unextracted for table in data.tables]
        extracted = extraction.run([data.examples for data in unextracted], tables)
        for data in unextracted:
            data.examples, data.regions = extraction.without_skipped(data.examples), extracted


def _attach_regions(data_sets: Sequence[_DataSet], selection: Selection | None) -> None:
    opened: dict[int, Any] = {}
    for data in data_sets:
        for named in (data.regions, data.extra_regions):
            if id(named) not in opened:
                opened[id(named)] = open_regions(named, selection)
        data.examples = data.examples.with_regions(opened[id(data.regions)], opened[id(data.extra_regions)])
        require_same_features(data_sets[0].examples.regions, data.examples.regions)


def _short_enough(examples: Examples, collator: Collator, limit: int | None) -> Examples:
    if limit is None or not (too_long := collator.word_counts(examples) > limit).any():
        return examples
    if too_long.all():
        raise UserError(f"{examples.where(0)} and on: every text has over {limit} tokens. Raise --max-train-tokens.")
    logger.warning("Left out %d of %d examples with over %d tokens.", too_long.sum(), len(examples), limit)
    return examples.select(np.flatnonzero(~too_long))
