"""`TrainingArguments` with batch sizes that do not depend on the number of devices."""

import logging
import math
import os
from dataclasses import dataclass, field

import torch
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from ..runtime.errors import UserError, refusals_as_mistakes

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

    batch_size: int | None = field(default=None, metadata={"help": "Examples in an update, over all devices."})
    batch_tokens: int | None = field(
        default=None, metadata={"help": "Padded tokens (words and regions) in an update, over all devices."}
    )
    micro_batches: int = field(
        default=1,
        metadata={
            "help": "Parts that an update is computed in, to save memory. Devices share them; the rest accumulate."
        },
    )
    eval_batch_tokens: int = field(default=4096, metadata={"help": "Padded tokens in an evaluation batch."})
    head_lr_multiplier: float = field(default=1.0, metadata={"help": "Scales the learning rate outside the encoder."})
    freeze: list[str] | None = field(
        default=None, metadata={"help": "Leave the weights whose names hold any of these as they are."}
    )
    early_stopping_patience: int | None = field(
        default=None,
        metadata={"help": "Stop after this many evaluations without a gain.", "aliases": "--early-stopping"},
    )
    teacher_weight: float = field(
        default=0.5, metadata={"help": "A teacher's share of the loss; labels have the rest."}
    )
    teacher_temperature: float = field(default=2.0, metadata={"help": "Softens the teacher's and student's logits."})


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

    adam_beta2: float = field(default=0.98, metadata={"help": "AdamW's second beta."})
    adam_epsilon: float = field(default=1e-6, metadata={"help": "AdamW's epsilon."})
    weight_decay: float = field(default=0.01, metadata={"help": "Decay of weights, except biases and LayerNorms."})

    ddp_find_unused_parameters: bool | None = field(
        default=True, metadata={"help": "Needed: each update leaves the other objectives' heads unused."}
    )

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
