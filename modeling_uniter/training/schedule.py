"""When a run logs, evaluates and saves, and what must hold as it begins."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..runtime.processes import on_every_process
from .states import require_free_states


class Schedule(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        state.compute_steps(args, state.max_steps)  # a resumed state has the intervals of its own time
        folder, steps = self.trainer.run_folder(), range(state.global_step + 1, state.max_steps + 1)
        on_every_process(lambda: require_free_states(folder, steps) if args.should_save else None)
        best = folder.path / f"checkpoint-{state.best_global_step}"
        if args.load_best_model_at_end and not state.best_model_checkpoint and best.is_dir():  # the folder has moved
            state.best_model_checkpoint = str(best)
        if self.trainer.continues_another_run:  # so that state is a start too
            self.trainer.remember_start(self.trainer.model, state.global_step)
        if args.label_smoothing_factor:
            self.trainer.model.config.label_smoothing = args.label_smoothing_factor

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.trainer.fitting.after_update(self.trainer.whole_model, state)
        if (stream := self.trainer.stream) is None:
            return
        state.epoch = state.global_step / stream.updates_per_epoch
        if state.epoch.is_integer() and state.global_step < state.max_steps:  # Trainer knows only of the last one
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch" and state.epoch >= args.eval_delay
            control.should_save |= args.save_strategy == "epoch"


@contextmanager
def callbacks_first(trainer: Trainer, *callbacks: TrainerCallback | None) -> Iterator[None]:
    """For the length of the block, they are called before the user's."""
    ours = list(filter(None, callbacks))
    trainer.callback_handler.callbacks[:0] = ours
    try:
        yield
    finally:
        for callback in ours:
            trainer.remove_callback(callback)
