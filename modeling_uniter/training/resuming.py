"""The part of `UniterTrainer` that saves its states so that no stop loses them, and goes on from them exactly."""

import logging
import shutil
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import TrainOutput, rotate_checkpoints

from ..data.sampler import Cursor
from ..runtime.errors import UserError
from ..runtime.files import writing
from ..runtime.identity import digest
from ..runtime.processes import gather, on_every_process
from ..runtime.stopping import stops_deferred
from .sharing import SharingTrainer
from .states import DRAFTS, TRAINER_STATE, commit_state, latest_state, read_record, require_whole
from .stream import Corpus, TrainingStream

logger = logging.getLogger(__name__)


class _Stopped(Exception):
    """Leaves Trainer's loop without finishing the run."""


class ResumingTrainer(SharingTrainer):
    corpora: list[Corpus]
    stream: TrainingStream | None
    run_id: str | None = None  # marks the states that the same command may go on from

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cursors: dict[int, Cursor] = {}
        self._batches: Any = None
        self._stops: list[int] = []
        self._earlier_loss, self._earlier_steps = 0.0, 0
        self._saved_step, self._is_saving = 0, False

    @cached_property
    def _data_digest(self) -> str:
        return digest([corpus.examples.digest() for corpus in self.corpora])

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """As Trainer's. Ctrl-C and SIGTERM take effect once the update in progress is made and saved."""
        state = resume_from_checkpoint or None
        if state is True and (state := latest_state(Path(self.args.output_dir))) is None:
            raise UserError(f"{self.args.output_dir} has no checkpoint to resume from.")
        self._begin(None if state is None else Path(state))
        with stops_deferred() as self._stops:
            try:
                output = super().train(state and str(state), *args, **kwargs)
            except _Stopped:
                output = None
            finally:  # loader workers ignore the signals, so nothing else would end them
                getattr(self._batches, "_shutdown_workers", lambda: None)()
        if output is None:  # another process got the signal, or the program's own handler let it pass
            raise KeyboardInterrupt
        total, steps = self._loss_so_far(self._total_loss_scalar - self._tr_loss.item())
        output.metrics["train_loss"] = total / max(steps, 1)
        return output._replace(training_loss=output.metrics["train_loss"])

    def require_resumable(self, state: Path | None) -> None:
        if state is not None:
            require_whole(state)
            if read_record(state).get("data", self._data_digest) != self._data_digest:
                raise UserError(
                    f"{state} was trained on other data, so it cannot be resumed. Give the same tables and regions, "
                    f"or start a new run from its weights with --model {state}."
                )

    def _begin(self, state: Path | None) -> None:
        self.require_resumable(state)
        record, self._first_step = {} if state is None else read_record(state), 0
        if state is not None:
            self._first_step = self.state.load_from_json(str(state / TRAINER_STATE)).global_step
            logger.info("Resuming from %s.", state)
        self._saved_step = self._first_step
        self._earlier_loss, self._earlier_steps = record.get("loss", (0.0, 0))
        self._results |= {int(step): results for step, results in record.get("results", {}).items()}
        self._cursors = {int(source): cursor for source, cursor in record.get("cursors", {}).items()}
        if self.stream is None:
            return
        self.stream.start = (0, {})
        if self.args.ignore_data_skip:
            self._cursors = {}
            return
        if "cursors" not in record:
            passed = islice(self.stream, self._first_step * self.args.gradient_accumulation_steps)
            self._cursors = {key.source: key.cursor for (key,) in passed}
        self.stream.start = (self._first_step, dict(self._cursors))

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """A tied weight is saved once, so it is not missing."""
        tied = getattr(self.model, "all_tied_weights_keys", {})
        missing = [name for name in load_result.missing_keys if name not in tied]
        super()._issue_warnings_after_load(load_result._replace(missing_keys=missing))

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        self._batches = epoch_iterator
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._cursors |= {batch["batch_key"].source: batch["batch_key"].cursor for batch in batches}
        return batches, count

    def _loss_so_far(self, logged: float) -> tuple[float, int]:
        """The sum of the losses of the whole run's updates, and their count."""
        total = self._earlier_loss + logged + self.accelerator.reduce(self._tr_loss, "mean").item()
        return total, self._earlier_steps + self.state.global_step - self._first_step

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        if self.accelerator.reduce(torch.tensor(len(self._stops), device=self.args.device), "sum"):
            if self._saved_step != self.state.global_step:
                self._save_checkpoint(model, trial)
            logger.warning("Stopped after update %d, which is saved.", self.state.global_step)
            raise _Stopped

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        weights = (getattr(weight, "to_local", weight.detach)() for weight in self.model.parameters())
        if not all(gather(all(bool(weight.isfinite().all()) for weight in weights))):
            raise UserError(
                f"The weights are no longer finite after update {self.state.global_step}, so they are not saved. "
                f"Lower the learning rate, or train without fp16."
            )
        super().save_model(output_dir, _internal_call)

    def _get_output_dir(self, trial: Any) -> str:
        folder = super()._get_output_dir(trial)
        return str(Path(folder, DRAFTS)) if self._is_saving else folder

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder, name = Path(self._get_output_dir(trial)), f"checkpoint-{self.state.global_step}"
        record: dict[str, Any] = {"run": self.run_id, "data": self._data_digest, "cursors": self._cursors}
        record["loss"] = self._loss_so_far(self._total_loss_scalar)

        def clear_drafts() -> None:
            if self.args.should_save:
                shutil.rmtree(folder / DRAFTS, ignore_errors=True)

        def commit() -> None:
            if self.args.should_save:
                self.state.save_to_json(str(folder / DRAFTS / name / TRAINER_STATE))
                commit_state(folder / DRAFTS / name, folder / name, record | {"results": self._results})

        on_every_process(clear_drafts)
        self._is_saving = True
        try:
            with writing(folder / name):
                super()._save_checkpoint(model, trial)
                if self.state.best_global_step == self.state.global_step:
                    self.state.best_model_checkpoint = str(folder / name)
                gather(None)  # every process has now written its part
                on_every_process(commit)
        finally:
            self._is_saving = False
            clear_drafts()
        self._saved_step = self.state.global_step
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder / name))
        if self.args.should_save:
            rotate_checkpoints(str(folder), self.args.save_total_limit, self.state.best_model_checkpoint, True)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._is_saving:
            super()._push_from_checkpoint(checkpoint_folder)
