"""`TrainingArguments` with batch sizes that do not depend on the number of devices."""

import logging
import math
import os
from dataclasses import dataclass, field

import torch
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from ..runtime.errors import UserError

logger = logging.getLogger(__name__)


@dataclass
class UniterTrainingArguments(TrainingArguments):
    """With neither `batch_size` nor `batch_tokens`, `per_device_train_batch_size` counts as usual."""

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
    teacher_weight: float = field(
        default=0.5, metadata={"help": "A teacher's share of the loss; labels have the rest."}
    )
    teacher_temperature: float = field(default=2.0, metadata={"help": "Softens the teacher's and student's logits."})

    # The original's optimiser.
    adam_beta2: float = field(default=0.98, metadata={"help": "AdamW's second beta."})
    adam_epsilon: float = field(default=1e-6, metadata={"help": "AdamW's epsilon."})
    weight_decay: float = field(default=0.01, metadata={"help": "Decay of weights, except biases and LayerNorms."})

    ddp_find_unused_parameters: bool | None = field(
        default=True, metadata={"help": "Needed: each update leaves the other objectives' heads unused."}
    )

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_tokens is not None:
            raise UserError("Give batch_size or batch_tokens, not both.")
        for name in ("batch_size", "batch_tokens", "micro_batches", "eval_batch_tokens", "per_device_train_batch_size"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise UserError(f"{name} must be at least 1, not {getattr(self, name)}.")
        if self.max_steps == 0 or (self.max_steps < 0 and self.num_train_epochs <= 0):
            raise UserError("Training needs max_steps or num_train_epochs above 0.")
        for name in ("head_lr_multiplier", "weight_decay"):
            if getattr(self, name) < 0:
                raise UserError(f"{name} cannot be negative.")
        if not 0 <= self.teacher_weight <= 1 or not self.teacher_temperature > 0:
            raise UserError("teacher_weight must be between 0 and 1, and teacher_temperature above 0.")
        if self.neftune_noise_alpha:
            raise UserError("NEFTune needs padded embeddings, and UNITER packs them. Leave out neftune_noise_alpha.")
        self.dataloader_pin_memory: bool = self.dataloader_pin_memory and torch.cuda.is_available()
        # Transformers allows bf16, or several processes, on a CPU only when told that there is nothing else.
        needs_telling = self.bf16 or int(os.environ.get("WORLD_SIZE", 1)) > 1
        self.use_cpu: bool = self.use_cpu or (needs_telling and not torch.accelerator.is_available())
        super().__post_init__()
        if self.report_to and (absent := set(self.report_to) - set(get_available_reporting_integrations())):
            raise UserError(f"report_to names {', '.join(sorted(absent))}. Install that package, or correct the name.")
        if self.n_gpu > 1:  # DataParallel would cut through retrieval's groups
            logger.warning("Using one GPU. To use them all, start with `torchrun` or `accelerate launch`.")
            self._n_gpu = 1
        needed = math.ceil(self.micro_batches / self.world_size)
        self.gradient_accumulation_steps: int = max(self.gradient_accumulation_steps, needed)

    @property
    def parts_per_update(self) -> int:
        return self.world_size * self.gradient_accumulation_steps

    @property
    def examples_per_update(self) -> int:
        """The effective batch, unless `batch_tokens` is set."""
        return self.batch_size or self.per_device_train_batch_size * self.parts_per_update
