"""The options of a run: our `TrainingArguments`, the recipes that set them, and the flags that beat a recipe."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import BeforeValidator, PositiveFloat, PositiveInt
from transformers import TrainingArguments
from transformers.hf_argparser import HfArg
from transformers.integrations import get_available_reporting_integrations
from transformers.trainer_utils import IntervalStrategy

from ..model.configuration_uniter import UniterConfig
from ..original.configs import is_original_config, translate_config
from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.files import PathLike
from ..runtime.options import Options, option_name, read_options, typed_options
from ..tasks.pretrain import parse_mix
from ..tasks.registry import TASKS, checked_settings, get_task
from ..tasks.task import RECIPES

logger = logging.getLogger(__name__)

_COUNTS = (
    *("batch_size", "batch_tokens", "micro_batches", "eval_batch_tokens", "gradient_accumulation_steps"),
    *("per_device_train_batch_size", "per_device_eval_batch_size", "early_stopping_patience"),
)
_NEEDED_DEFAULTS = {
    "auto_find_batch_size": False,
    "train_sampling_strategy": "random",
    "dataloader_in_order": True,
    "batch_eval_metrics": False,
    "eval_do_concat_batches": True,
    "include_for_metrics": [],
    "fp16_full_eval": False,
    "bf16_full_eval": False,
}


@dataclass
class OwnOptions:
    """What we add to `TrainingArguments`."""

    batch_size: int | None = HfArg(default=None, help="Examples in an update, over all devices.")
    batch_tokens: int | None = HfArg(default=None, help="Padded words and regions in an update, over all devices.")
    micro_batches: int = HfArg(
        default=1, help="Parts that an update is computed in, to save memory. Devices share them; the rest accumulate."
    )
    eval_batch_tokens: int = HfArg(default=4096, help="Padded tokens in an evaluation batch.")
    head_lr_multiplier: float = HfArg(default=1.0, help="Scales the learning rate outside the encoder.")
    freeze: list[str] | None = HfArg(default=None, help="Parts of the names of weights not to train.")  # noqa: RUF009
    early_stopping_patience: int | None = HfArg(
        default=None, help="Stop after this many evaluations without a gain.", aliases="--early-stopping"
    )
    teacher_weight: float = HfArg(default=0.5, help="A teacher's share of the loss; labels have the rest.")
    teacher_temperature: float = HfArg(default=2.0, help="Softens the teacher's and student's logits.")


@dataclass
class UniterTrainingArguments(OwnOptions, TrainingArguments):
    """`TrainingArguments` with the original's optimiser, and with more options for `UniterTrainer`.

    Args:
        batch_size: Examples in an update, over all devices.
        batch_tokens: Padded tokens in an update. With neither, `per_device_train_batch_size` counts as usual.
        micro_batches: Parts that an update is computed in, to save memory.
        eval_batch_tokens: Padded tokens in an evaluation batch.
        head_lr_multiplier: Scales the learning rate outside the encoder.
        freeze: Parts of the names of weights that are not to train, such as `word_embeddings`.
        early_stopping_patience: Stop after this many evaluations in a row without a better `metric_for_best_model`.
        teacher_weight: A teacher's share of the loss.
        teacher_temperature: Softens the teacher's and the student's logits.
    """

    adam_beta2: float = HfArg(default=0.98, help="AdamW's second beta.")
    adam_epsilon: float = HfArg(default=1e-6, help="AdamW's epsilon.")
    weight_decay: float = HfArg(default=0.01, help="Decay of weights, except biases and LayerNorms.")
    ddp_find_unused_parameters: bool | None = HfArg(default=True, help="An update leaves other objectives' heads idle.")

    def __post_init__(self) -> None:
        self._check_ranges()
        self.dataloader_pin_memory: bool = self.dataloader_pin_memory and torch.cuda.is_available()
        # Transformers allows bf16 on a CPU only when told to use it, and joins no processes on Apple's GPU.
        is_launched, has_none = int(os.environ.get("WORLD_SIZE", 1)) > 1, not torch.accelerator.is_available()
        needs_cpu = (has_none and self.bf16) or (is_launched and (has_none or torch.backends.mps.is_available()))
        self.use_cpu: bool = self.use_cpu or needs_cpu
        with refusals_as_mistakes("The training options"):
            super().__post_init__()
        if self.report_to and (absent := set(self.report_to) - set(get_available_reporting_integrations())):
            raise UserError(f"report_to names {', '.join(sorted(absent))}. Install that package, or correct the name.")
        use_one_gpu(self)
        needed = math.ceil(self.micro_batches / self.world_size)
        self.gradient_accumulation_steps: int = max(self.gradient_accumulation_steps, needed)

    def _check_ranges(self) -> None:
        if self.batch_size is not None and self.batch_tokens is not None:
            raise UserError("Give batch_size or batch_tokens, not both.")
        for name in _COUNTS:
            if (count := getattr(self, name)) is not None and count < 1:
                raise UserError(f"{name} must be at least 1, not {count}.")
        for name in ("learning_rate", "head_lr_multiplier", "weight_decay"):
            if not getattr(self, name) >= 0:
                raise UserError(f"{name} cannot be negative.")
        for name in ("teacher_weight", "label_smoothing_factor", "adam_beta1", "adam_beta2"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"{name} must be between 0 and 1.")
        if not self.teacher_temperature > 0:
            raise UserError("teacher_temperature must be above 0.")
        if self.max_steps == 0 or (self.max_steps < 0 and self.num_train_epochs <= 0):
            raise UserError("Training needs max_steps or num_train_epochs above 0.")


def own_options(args: TrainingArguments) -> OwnOptions:
    """Their defaults, for plain `TrainingArguments`."""
    return args if isinstance(args, OwnOptions) else OwnOptions()


def parts_per_update(args: TrainingArguments) -> int:
    return args.world_size * args.gradient_accumulation_steps


def examples_per_update(args: TrainingArguments) -> int:
    """The effective batch, unless `batch_tokens` is set."""
    return own_options(args).batch_size or args.per_device_train_batch_size * parts_per_update(args)


def rises_with_merit(metric: str) -> bool:
    return not metric.endswith(("loss", "mse", "mae"))


def use_one_gpu(args: TrainingArguments) -> None:
    """DataParallel would cut through retrieval's groups."""
    if args.n_gpu > 1:
        logger.warning("Using one GPU. To use them all, start with `torchrun` or `accelerate launch`.")
        args._n_gpu = 1


def fit_to_examples(args: TrainingArguments) -> None:
    """Our stream makes the batches of `load_examples`' tables, and their task evaluates them."""
    for name, default in _NEEDED_DEFAULTS.items():
        if getattr(args, name, default) != default:
            raise UserError(f"{name} does not work with a task's own batches and evaluation. Leave it out.")
    if args.ddp_find_unused_parameters is None:
        args.ddp_find_unused_parameters = True


def fit_to_dataset(args: TrainingArguments) -> None:
    """Trainer makes the batches of any other data set, and counts them for each device."""
    own = own_options(args)
    if own.batch_tokens or examples_per_update(args) % parts_per_update(args):
        raise UserError(
            f"With a Dataset, give a batch_size that {parts_per_update(args)} parts divide. "
            f"Other sizes, and batch_tokens, need the result of `load_examples`."
        )
    args.per_device_train_batch_size = examples_per_update(args) // parts_per_update(args)


Recipe = PathLike | Mapping[str, object] | None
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
    "max_epochs": PositiveFloat,
    "lora": bool,
    "lora_rank": PositiveInt,
    **{"conf_th": float, "min_bb": int, "max_bb": int, "num_bb": int},
}
# Setting one of a group cancels what an earlier set said about the others.
_BATCH, _LENGTH = ("batch_size", "batch_tokens", "per_device_train_batch_size"), ("max_steps", "num_train_epochs")
_CANCELLED = {_BATCH: (*_BATCH, "micro_batches"), _LENGTH: (*_LENGTH, "max_epochs")}
_PATH_OPTIONS = ("table", "regions", "extra_regions", "model", "tokenizer", "teacher", "answers")
LORA_LEARNING_RATE = 1e-3
EVALUATIONS_FOR_METRIC, EVALUATIONS_FOR_STOPPING = 10, 20
FEWEST_UPDATES, FEWEST_LOGS = 100, 10
PATIENCE = "early_stopping_patience"
# These are known by content, not by path.
INPUT_OPTIONS = ("model", "model_config", "tokenizer", "teacher", "corpora", "validation_sets", "answers")
_VALIDATION_OPTIONS = ("metric_for_best_model", "load_best_model_at_end", "do_eval", "eval_on_start", PATIENCE)
_DATA_SET: dict[str, object] = dict.fromkeys(("table", "regions", "extra_regions"), object)
_DATA_SET |= dict.fromkeys(("split", "name", "encoding", "list_separator"), str)
_DATA_SET |= {"columns": dict[str, str], "mix": Annotated[object, BeforeValidator(parse_mix)], "ratio": float}
# Options that would do nothing without another.
_NEEDS = {"teacher_weight": "teacher", "teacher_temperature": "teacher", "lora_rank": "lora"}
_NEEDS |= dict.fromkeys(("hub_model_id", "hub_revision", "hub_private_repo"), "push_to_hub")


def read_recipe(
    task: str, recipe: Recipe, remap: Mapping[str, str] | None = None, gpus: int | None = None, starter_version: int = 0
) -> Options:
    """A recipe's options. A file or mapping builds on `laptop`, unless its `extends` names another recipe or is null.

    `remap` and `gpus` serve the original's JSON configs, which build on nothing. `starter_version` is that of the
    starter which the run's start descends from, or 0.
    """
    known = get_task(task).recipes()
    if starter_version:
        own = read_options(RECIPES / "starter.yaml")
        own |= own["first"] if starter_version == 1 else {}
        plain = get_task(task).without_additions(known[DEFAULT_RECIPE])
        known[DEFAULT_RECIPE] = override(plain, own["all"] | own.get(task, {}))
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
    cancelled = {name for group, names in _CANCELLED.items() if later.keys() & group for name in names}
    return {name: value for name, value in earlier.items() if name not in cancelled} | later


@dataclass
class RunPlan:
    """A run's options: those that were `given`, over its recipe's, over the `defaults` that a stored run keeps."""

    task: str
    given: Options
    recipe: Recipe
    remap: Mapping[str, str] | None
    original_gpus: int | None
    defaults: Options = field(default_factory=dict)
    starter_version: int = 0
    has_additions: bool = True

    def __post_init__(self) -> None:
        self.given = {name: value for name, value in self.given.items() if value is not None}
        if "lora_rank" in self.given:
            self.given.setdefault("lora", True)
        recipe = read_recipe(self.task, self.recipe, self.remap, self.original_gpus, self.starter_version)
        if not self.has_additions:
            recipe = get_task(self.task).without_additions(recipe)
        if self.given.get("lora") and not isinstance(self.recipe, Mapping) and not Path(self.recipe or "").is_file():
            recipe |= {"learning_rate": LORA_LEARNING_RATE, "head_lr_multiplier": 1.0}
        self.options = override(self.defaults | recipe, self.given)
        for name, needed in _NEEDS.items():
            if name in self.given and needed not in self.options:
                raise UserError(f"{flag(name)} does nothing without {flag(needed)}. Add that, or leave it out.")
        if self.options.get("do_predict") or self.options.get("prediction_loss_only"):
            raise UserError("Leave out --do-predict and --prediction-loss-only. `uniter predict` makes predictions.")
        if "tokenizer" in self.options and self.options.get("lora"):
            raise UserError("An adapter keeps its base's words, so --tokenizer does not go with --lora.")

    def for_start(self, start: UniterConfig) -> Self:
        """The paper's model gets only the additions that were asked for, by name or with a recipe."""
        if start.is_aligned:
            return replace(self, starter_version=2 if start.is_grounded else 1)
        return replace(self, has_additions=False) if start.converted and self.recipe is None else self

    @property
    def settings(self) -> Options:
        task = get_task(self.task)
        return checked_settings(task, {name: value for name, value in self.options.items() if name in task.settings})

    @property
    def resume(self) -> bool | str | None:
        value = self.options.get("resume_from_checkpoint")
        return {"true": True, "false": None, "none": None, "": None}.get(str(value).lower(), str(value))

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
        metric, patience = values.get("metric_for_best_model"), values.get(PATIENCE)
        if patience and not self.keeps_best:
            raise UserError("Early stopping needs evaluations, and ends with the best weights. Do not turn them off.")
        if (metric or "eval_steps" in values or patience) and values.setdefault("eval_strategy", "steps") == "steps":
            values.setdefault("eval_steps", 1 / (EVALUATIONS_FOR_STOPPING if patience else EVALUATIONS_FOR_METRIC))
        if metric:
            values.setdefault("greater_is_better", rises_with_merit(metric))
        return UniterTrainingArguments(**values)

    def fit_length(self, args: UniterTrainingArguments, updates_per_epoch: int) -> None:
        """`max_epochs` shortens a run on a small table, and a short run logs often enough to have curves."""
        if args.max_steps > 0 and (epochs := self.options.get("max_epochs")):
            args.max_steps = min(args.max_steps, max(math.ceil(epochs * updates_per_epoch), FEWEST_UPDATES))
        if args.max_steps > 0 and "logging_steps" not in self.given:
            args.logging_steps = min(args.logging_steps, max(args.max_steps // FEWEST_LOGS, 1))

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


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
