"""Training one head under Transformers' Trainer, from its last state if it has one."""

import math
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.outputs import OwnedFolder
from ..runtime.processes import gather, is_main, on_main, rank_and_count
from ..training.arguments import UniterTrainingArguments
from ..training.states import install_state, latest_state, rotate_states, shared_draft
from ..training.stopping import saving_before_a_stop

SGD_MOMENTUM = 0.9  # Segmenter's, with Nesterov's rule
_STOCK = {field.name: field.default for field in fields(TrainingArguments) if field.init}
_DEFAULTS = {name: _STOCK[name] for name in ("adam_beta2", "adam_epsilon", "weight_decay")}
_DEFAULTS |= {"save_steps": 0.25, "save_total_limit": 2, "logging_steps": 0.1, "logging_nan_inf_filter": False}
# A head is no Transformers model, takes its own loss, and is scored once, so these would do nothing or fail.
_FOREIGN = (
    "label_smoothing",
    "neftune",
    "gradient_checkpointing",
    "eval_",
    "load_best",
    "metric_for",
    "push_to",
    "hub_",
)
ARGUMENTS = [name for name in _STOCK if not name.startswith((*_FOREIGN, "resume_from"))]


def head_arguments(options: Mapping[str, object]) -> TrainingArguments:
    with refusals_as_mistakes("The training arguments"):
        args = UniterTrainingArguments(**(_DEFAULTS | dict(options) | {"remove_unused_columns": False}))  # type: ignore[arg-type]
    if args.batch_size:
        args.per_device_train_batch_size = math.ceil(args.batch_size / rank_and_count()[1])
    return args


class _Watch(TrainerCallback):
    """Moves each state out of the draft that Trainer saves in, and ends a run that diverges."""

    def __init__(self, states: OwnedFolder) -> None:
        self.states = states

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        gather(None)  # every process has now written its part
        on_main(lambda: install_state(self.states, Path(args.output_dir, f"checkpoint-{state.global_step}"), {}))
        on_main(lambda: rotate_states(self.states, args.save_total_limit, state.global_step, None))

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        if not math.isfinite(loss := logs.get("loss", logs.get("train_loss", 0.0))):
            raise UserError(f"The head's loss is {loss} by update {state.global_step}. Lower --learning-rate.")


def _as_batched(batch: object) -> object:
    return batch


def train_head(head: torch.nn.Module, dataset: object, args: TrainingArguments, states: OwnedFolder) -> None:
    sgd = (torch.optim.SGD, {"lr": args.learning_rate, "momentum": SGD_MOMENTUM, "nesterov": True})
    state = on_main(lambda: latest_state(states.path))
    with shared_draft(states, saves=is_main()) as draft:
        args.output_dir, optimizer = str(draft), sgd if args.optim == "sgd" else None
        trainer = Trainer(
            head, args, _as_batched, dataset, callbacks=[_Watch(states)], optimizer_cls_and_kwargs=optimizer
        )
        with saving_before_a_stop(trainer):
            trainer.train(resume_from_checkpoint=state and str(state))
    trainer.accelerator.unwrap_model(head, keep_fp32_wrapper=False).eval()
