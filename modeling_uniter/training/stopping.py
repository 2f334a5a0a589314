"""Ending any `Trainer`'s loop on Ctrl-C or SIGTERM, once the update in progress is made and saved."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..runtime.processes import stops_deferred

logger = logging.getLogger(__name__)


class _Stopped(Exception):
    """Leaves Trainer's loop without finishing the run."""


class _StopAfterSaving(TrainerCallback):
    def __init__(self, trainer: Trainer, signals: list[int]) -> None:
        self.trainer, self.signals = trainer, signals

    def _is_asked(self) -> bool:
        """A signal to one process stops them all."""
        count = torch.tensor(len(self.signals), device=self.trainer.args.device)
        return bool(self.trainer.accelerator.reduce(count, "sum"))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save |= self._is_asked()

    on_evaluate = on_step_end

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._is_asked():
            logger.warning("Stopped after update %d, which is saved.", state.global_step)
            raise _Stopped


@contextmanager
def saving_before_a_stop(trainer: Trainer) -> Iterator[None]:
    """Around `trainer.train()`."""
    stopped = False
    with stops_deferred() as signals:
        trainer.add_callback(callback := _StopAfterSaving(trainer, signals))
        try:
            yield
        except _Stopped:
            stopped = True
        finally:
            trainer.remove_callback(callback)
    if stopped:  # another process got the signal, or the program's own handler let it pass
        raise KeyboardInterrupt
