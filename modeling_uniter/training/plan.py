"""A run's options: the recipe under the flags, and the `TrainingArguments` that follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import BeforeValidator
from transformers.trainer_utils import IntervalStrategy

from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.options import Options, typed_options
from ..tasks.pretrain import parse_mix
from ..tasks.registry import checked_settings, get_task
from .arguments import UniterTrainingArguments
from .best import rises_with_merit
from .recipes import ARGUMENT_TYPES, checked_options, override, read_recipe, without_additions

LORA_LEARNING_RATE = 1e-3
EVALUATIONS_FOR_CHOSEN_METRIC, EVALUATIONS_FOR_STOPPING, FEWEST_LOGS = 10, 20, 10
PATIENCE = "early_stopping_patience"
# These are known by content, not by path.
INPUT_OPTIONS = ("model", "model_config", "tokenizer", "teacher", "corpora", "validation_sets")
_VALIDATION_OPTIONS = ("metric_for_best_model", "load_best_model_at_end", "do_eval", "eval_on_start", PATIENCE)
_DATA_SET: dict[str, object] = dict.fromkeys(("table", "regions", "extra_regions"), object)
_DATA_SET |= dict.fromkeys(("split", "name", "encoding", "list_separator"), str)
_DATA_SET |= {"columns": dict[str, str], "mix": Annotated[object, BeforeValidator(parse_mix)], "ratio": float}
# Options that would do nothing without another.
_NEEDS = {"teacher_weight": "teacher", "teacher_temperature": "teacher", "lora_rank": "lora"}
_NEEDS |= dict.fromkeys(("hub_model_id", "hub_revision", "hub_private_repo"), "push_to_hub")


@dataclass
class RunPlan:
    task: str
    recipe: Options
    given: Options
    names_no_recipe: bool

    @classmethod
    def of(
        cls,
        task: str,
        recipe: PathLike | Mapping[str, object] | None,
        remap: Mapping[str, str] | None,
        original_gpus: int | None,
        options: Mapping[str, object],
        starter_version: int = 0,
    ) -> Self:
        given = {name: value for name, value in checked_options(options, "train", task).items() if value is not None}
        if "lora_rank" in given:
            given.setdefault("lora", True)
        plan = cls(task, read_recipe(task, recipe, remap, original_gpus, starter_version), given, recipe is None)
        if given.get("lora") and not isinstance(recipe, Mapping) and not Path(recipe or "").is_file():
            plan.recipe |= {"learning_rate": LORA_LEARNING_RATE, "head_lr_multiplier": 1.0}
        for name, needed in _NEEDS.items():
            if name in given and needed not in plan.options:
                raise UserError(f"{_flag(name)} does nothing without {_flag(needed)}. Add that, or leave it out.")
        if plan.options.get("do_predict") or plan.options.get("prediction_loss_only"):
            raise UserError("Leave out --do-predict and --prediction-loss-only. `uniter predict` makes predictions.")
        return plan

    @property
    def options(self) -> Options:
        return override(self.recipe, self.given)

    @property
    def settings(self) -> Options:
        task = get_task(self.task)
        return checked_settings(task, {name: value for name, value in self.options.items() if name in task.settings})

    @property
    def resume(self) -> bool | str | None:
        value = self.options.get("resume_from_checkpoint")
        return {"true": True, "false": None, "none": None, "": None}.get(str(value).lower(), str(value))

    def for_the_papers_model(self) -> Self:
        """It gets only the additions that were asked for, by name or with a recipe."""
        return replace(self, recipe=without_additions(self.task, self.recipe)) if self.names_no_recipe else self

    def data_sets(self, name: str) -> list[Options]:
        """The checked entries of `corpora` or `validation_sets`."""
        entries = []
        for place, written in enumerate(self.options.get(name, ()), 1):
            entry = typed_options(written, _DATA_SET, origin := f"Entry {place} of `{name}`")
            if entry.get("table") is None:
                raise UserError(f"{origin} must have `table`.")
            entries.append({key: value for key, value in entry.items() if value is not None})
        return entries

    def arguments(self, output_dir: PathLike) -> UniterTrainingArguments:
        values = {name: value for name, value in self.options.items() if name in ARGUMENT_TYPES}
        values |= {"output_dir": str(output_dir), "load_best_model_at_end": False}  # `keep_best` needs no saved state
        if not values.get("fp16") and not values.get("use_cpu") and torch.cuda.is_available():
            values.setdefault("bf16", torch.cuda.is_bf16_supported(including_emulation=False))
        if values.get(PATIENCE):
            if not self.keeps_best:
                raise UserError(
                    "Early stopping needs evaluations, and ends with the best weights. Do not turn them off."
                )
            if values.get("eval_strategy", "steps") == "steps":
                values.setdefault("eval_steps", 1 / EVALUATIONS_FOR_STOPPING)
        if metric := values.get("metric_for_best_model"):
            values.setdefault("greater_is_better", rises_with_merit(metric))
            if values.setdefault("eval_strategy", "steps") == "steps":
                values.setdefault("eval_steps", 1 / EVALUATIONS_FOR_CHOSEN_METRIC)
        if "eval_steps" in values:
            values.setdefault("eval_strategy", "steps")
        if "logging_steps" not in self.given and values.get("max_steps", 0) > 0:  # a short run has curves too
            values["logging_steps"] = min(values.get("logging_steps", 500), max(values["max_steps"] // FEWEST_LOGS, 1))
        return UniterTrainingArguments(**values)

    def require_no_evaluation(self) -> None:
        asks_when = "eval_steps" in self.given or self.given.get("eval_strategy", "no") != IntervalStrategy.NO
        if asks_when or any(map(self.given.get, _VALIDATION_OPTIONS)) or self.given.get("save_strategy") == "best":
            raise UserError("Evaluating during training needs --validation, --validation-fraction or a `split` column.")

    @property
    def keeps_best(self) -> bool:
        never_evaluates = self.options.get("eval_strategy") == IntervalStrategy.NO
        if never_evaluates and self.given.get("load_best_model_at_end"):
            raise UserError("--load-best-model-at-end needs evaluations. Leave out --eval-strategy no.")
        return self.options.get("load_best_model_at_end", True) and not never_evaluates


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
