"""Training one head under Transformers' Trainer, from its last state if it has one."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from ..runtime.errors import UserError
from ..runtime.files import writing
from ..runtime.processes import gather, on_main, rank_and_count
from ..runtime.stopping import stops_deferred
from ..training.states import latest_state

SGD_MOMENTUM = 0.9  # Segmenter's, with Nesterov's rule


def head_arguments(options: Mapping[str, Any], folder: Path) -> TrainingArguments:
    values = {"save_steps": 0.25, "save_total_limit": 2, "logging_steps": 0.1, "logging_nan_inf_filter": False}
    values |= {"use_cpu": not torch.accelerator.is_available(), "dataloader_pin_memory": torch.cuda.is_available()}
    given = dict(options)
    if (batch := given.pop("batch_size", None)) is not None:
        given["per_device_train_batch_size"] = math.ceil(batch / rank_and_count()[1])
    return TrainingArguments(**(values | given | {"output_dir": str(folder), "remove_unused_columns": False}))


class _Watch(TrainerCallback):
    def __init__(self, stops: list[int]) -> None:
        self.stops, self.stopped = stops, False

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if any(gather(bool(self.stops))):
            self.stopped = control.should_save = control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **others: Any) -> None:
        if not math.isfinite(loss := logs.get("loss", logs.get("train_loss", 0.0))):
            raise UserError(f"The head's loss is {loss} by update {state.global_step}. Lower --learning-rate.")


def _as_batched(batch: Any) -> Any:
    return batch


def train_head(head: torch.nn.Module, dataset: Any, args: TrainingArguments) -> None:
    sgd = (torch.optim.SGD, {"lr": args.learning_rate, "momentum": SGD_MOMENTUM, "nesterov": True})
    state = on_main(lambda: latest_state(Path(args.output_dir)))
    with stops_deferred() as stops, writing(Path(args.output_dir)):
        watch = _Watch(stops)
        optimizer = sgd if args.optim == "sgd" else None
        trainer = Trainer(head, args, _as_batched, dataset, callbacks=[watch], optimizer_cls_and_kwargs=optimizer)
        trainer.train(resume_from_checkpoint=state and str(state))
    if watch.stopped:
        raise KeyboardInterrupt
    trainer.accelerator.unwrap_model(head, keep_fp32_wrapper=False).eval()
