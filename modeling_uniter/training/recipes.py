"""Recipes: named or user-written sets of options, and the rules by which a later set overrides an earlier one."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from pydantic import PositiveInt

from ..original.configs import is_original_config, translate_config
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.options import Options, option_name, read_options, typed_options
from ..tasks.registry import TASKS, get_task
from ..tasks.task import RECIPES
from .arguments import UniterTrainingArguments

DEFAULT_RECIPE = "laptop"
ARGUMENT_TYPES: dict[str, object] = {field.name: field.type for field in fields(UniterTrainingArguments) if field.init}
ARGUMENT_TYPES |= {"resume_from_checkpoint": bool | str, "fsdp": bool | str | list[str]}
RUN_OPTIONS = {
    "model": str,
    "model_config": str,
    "tokenizer": str,
    "teacher": str,
    "corpora": list[dict[str, object]],
    "validation_sets": list[dict[str, object]],
    "lora": bool,
    "lora_rank": PositiveInt,
    **{"conf_th": float, "min_bb": int, "max_bb": int, "num_bb": int},
}
# Setting one of a group cancels what an earlier set said about the others.
_ALTERNATIVES = (("batch_size", "batch_tokens", "per_device_train_batch_size"), ("max_steps", "num_train_epochs"))
_PATH_OPTIONS = ("table", "regions", "extra_regions", "model", "tokenizer", "teacher", "answers")


def without_additions(task: str, options: Mapping[str, object]) -> Options:
    return get_task(task).without_additions(options)


def read_recipe(
    task: str,
    recipe: PathLike | Mapping[str, object] | None,
    remap: Mapping[str, str] | None = None,
    gpus: int | None = None,
    starter_version: int = 0,
) -> Options:
    """A recipe's options. A file or mapping builds on `laptop`, unless its `extends` names another recipe or is null.

    `remap` and `gpus` serve the original's JSON configs, which build on nothing.
    """
    known = get_task(task).recipes()
    if starter_version:
        own = read_options(RECIPES / "starter.yaml")
        own |= own["first"] if starter_version == 1 else {}
        known[DEFAULT_RECIPE] = override(without_additions(task, known[DEFAULT_RECIPE]), own["all"] | own.get(task, {}))
    if isinstance(recipe, Mapping):
        options, origin = dict(recipe), "the recipe"
    elif (name := str(recipe or DEFAULT_RECIPE)).casefold() in known:
        return known[name.casefold()]
    elif Path(name).is_file():
        options, origin = read_options(Path(name)), name
        if is_original_config(options):
            return checked_options(translate_config(task, options, Path(name), remap, gpus), origin, task)
        options = beside(Path(name).parent, options)
    else:
        raise UserError(f"The recipe '{name}' is neither a file nor one of {task}'s: {', '.join(known)}.")
    parent = options.pop("extends", DEFAULT_RECIPE)
    if parent is not None and str(parent).casefold() not in known:
        raise UserError(f"{origin}: `extends` must be one of {', '.join(known)}, or null.")
    return override({} if parent is None else known[str(parent).casefold()], checked_options(options, origin, task))


def read_options_file(path: Path) -> Options:
    """A YAML or JSON mapping, with its paths made to start from its folder."""
    return beside(path.parent, read_options(path))


def beside(folder: Path, options: Options) -> Options:
    """Paths in a recipe file start from its folder, where such a file exists."""

    def located(name: str, value: object) -> object:
        if isinstance(value, dict) and name != "columns":
            return beside(folder, value)
        if isinstance(value, list):
            return [located(name, item) for item in value]
        is_path = name in _PATH_OPTIONS and isinstance(value, str) and os.path.exists(folder / value)
        return str(folder / str(value)) if is_path else value

    return {name: located(option_name(name), value) for name, value in options.items()}


def checked_options(options: Mapping[str, object], origin: str, task: str | None = None) -> Options:
    """The options of a run under their own names and types. With a task, its settings are among them."""
    given = {option_name(name): value for name, value in options.items()}
    settings = {} if task is None else {name: setting.kind for name, setting in get_task(task).settings.items()}
    kinds = ARGUMENT_TYPES | RUN_OPTIONS | settings
    for name in given.keys() - kinds:
        if task and any(name in other.settings for other in TASKS.values()):
            raise UserError(f"{origin}: the task {task} has no setting {name}. It has: {', '.join(settings)}.")
    checked = typed_options(options, kinds, origin)
    # Runs are recognised by the JSON of their options, in which 500 and 500.0 differ.
    whole = {name for name, value in given.items() if type(value) is int and isinstance(checked[name], float)}
    return checked | {name: given[name] for name in whole - settings.keys()}


def override(earlier: Mapping[str, object], later: Mapping[str, object]) -> Options:
    later = {name: value for name, value in later.items() if value is not None}
    cancelled = {name for group in _ALTERNATIVES if later.keys() & group for name in group}
    if later.keys() & _ALTERNATIVES[0]:
        cancelled.add("micro_batches")
    return {name: value for name, value in earlier.items() if name not in cancelled} | later
