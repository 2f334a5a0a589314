"""Recipes: named or user-written sets of options, and the rules by which a later set overrides an earlier one."""

import difflib
from collections.abc import Mapping
from dataclasses import fields
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from ..original.configs import is_original_config, translate_config
from ..original.region_records import SELECTION_OPTIONS
from ..runtime.errors import UserError
from ..runtime.files import PathLike, read_json
from ..tasks.settings import SETTINGS
from .arguments import UniterTrainingArguments

DEFAULT_RECIPE = "laptop"
ARGUMENT_TYPES = {field.name: field.type for field in fields(UniterTrainingArguments) if field.init}
RUN_OPTIONS = (
    "model",
    "model_config",
    "corpora",
    "validation_sets",
    "lora",
    "lora_rank",
    "teacher",
    *SELECTION_OPTIONS,
)
# Setting one of a group cancels what an earlier set said about the others.
_ALTERNATIVES = (("batch_size", "batch_tokens", "per_device_train_batch_size"), ("max_steps", "num_train_epochs"))
_PATH_OPTIONS = ("table", "regions", "extra_regions", "model", "teacher", "answers")


def named_recipes(task: str) -> dict[str, dict[str, Any]]:
    return yaml.safe_load((resources.files("modeling_uniter.tasks") / "recipes" / f"{task}.yaml").read_text("utf-8"))


def read_recipe(
    task: str,
    recipe: PathLike | Mapping[str, Any] | None,
    remap: Mapping[str, str] | None = None,
    gpus: int | None = None,
) -> dict[str, Any]:
    """A recipe's options. A file or mapping builds on `laptop`, unless its `extends` names another recipe or is null.

    `remap` and `gpus` serve the original's JSON configs, which build on nothing.
    """
    if isinstance(recipe, Mapping):
        options, origin = dict(recipe), "the recipe"
    elif (name := str(recipe or DEFAULT_RECIPE)).casefold() in (known := named_recipes(task)):
        return dict(known[name.casefold()])
    elif Path(name).is_file():
        options, origin = _read_file(Path(name)), name
        if is_original_config(options):
            return checked_options(translate_config(task, options, Path(name), remap, gpus), origin)
        options = _beside(Path(name).parent, options)
    else:
        raise UserError(f"The recipe '{name}' is neither a file nor one of {task}'s: {', '.join(known)}.")
    parent = options.pop("extends", DEFAULT_RECIPE)
    if parent is not None and str(parent).casefold() not in named_recipes(task):
        raise UserError(f"{origin}: `extends` must be one of {', '.join(named_recipes(task))}, or null.")
    return override({} if parent is None else read_recipe(task, parent), checked_options(options, origin))


def read_options_file(path: Path) -> dict[str, Any]:
    """A YAML or JSON mapping, with its paths made to start from its folder."""
    return _beside(path.parent, _read_file(path))


def _read_file(path: Path) -> dict[str, Any]:
    try:  # JSON is nearly YAML, but may be indented with tabs
        options = read_json(path) if path.suffix.lower() == ".json" else yaml.safe_load(path.read_text("utf-8-sig"))
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid UTF-8 YAML: {error}") from error
    if not isinstance(options, dict):
        raise UserError(f"{path} must map option names to values, such as `learning_rate: 1.0e-4`.")
    return options


def _beside(folder: Path, value: Any, name: str = "") -> Any:
    """Paths in a recipe file start from its folder, where such a file exists."""
    if isinstance(value, dict) and name != "columns":
        return {key: _beside(folder, item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_beside(folder, item, name) for item in value]
    return (
        str(folder / value) if name in _PATH_OPTIONS and isinstance(value, str) and (folder / value).exists() else value
    )


def checked_options(options: Mapping[str, Any], origin: str) -> dict[str, Any]:
    known = [*ARGUMENT_TYPES, *SETTINGS, *RUN_OPTIONS]
    checked = {}
    for written, value in options.items():
        if (name := str(written).lower().replace("-", "_")) not in known:
            guesses = difflib.get_close_matches(name, known, n=1)
            raise UserError(
                f"{origin}: there is no option `{written}`." + "".join(f" Did you mean `{g}`?" for g in guesses)
            )
        for kind in (int, float):
            if ARGUMENT_TYPES.get(name) in (kind, kind | None) and isinstance(value, str):
                try:
                    value = kind(value)  # YAML reads 1e-4 as text
                except ValueError:
                    raise UserError(f"{origin}: `{written}` must be a number, not '{value}'.") from None
        checked[name] = value
    return checked


def override(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    later = {name: value for name, value in later.items() if value is not None}
    cancelled = {name for group in _ALTERNATIVES if later.keys() & group for name in group}
    if later.keys() & _ALTERNATIVES[0]:
        cancelled.add("micro_batches")
    return {name: value for name, value in earlier.items() if name not in cancelled} | later
