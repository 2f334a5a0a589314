"""The `checkpoint-N` folders of a run: what they hold, which are whole and ours, and saving one before a stop."""

import logging
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from accelerate import Accelerator
from safetensors import SafetensorError, safe_open
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..data.sampling import Cursor
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import json_text, read_json, require_known_version, writing
from ..runtime.outputs import CARD, OwnedFolder
from ..runtime.processes import on_every_process, rank_and_count, stops_deferred
from ..tasks.task import Metrics

logger = logging.getLogger(__name__)

STATE_RECORD, STATE_VERSION = "resume.json", 2
TRAINER_STATE, SCHEDULER = "trainer_state.json", "scheduler.pt"
STATE_FILES = (
    r"trainer_state\.json|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|(optimizer|pytorch_model_fsdp)\.bin"
    r"|(model(-\d+-of-\d+)?|adapter_model|best)\.safetensors"
)


@dataclass
class Progress:
    """What a run has done so far, beyond Trainer's own state. A state holds it, so a resumed run reports all."""

    cursors: dict[int, Cursor] = field(default_factory=dict)  # by source
    results: dict[int, dict[str, Metrics]] = field(default_factory=dict)  # by update, then by data set
    loss_sum: float = 0.0  # of this process
    updates: int = 0  # that `loss_sum` covers
    unlogged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # losses, by objective

    @classmethod
    def read(cls, state: Path) -> Self:
        record = read_record(state)
        cursors = {int(source): cursor for source, cursor in record.get("cursors", {}).items()}
        results = {int(step): figures for step, figures in record.get("results", {}).items()}
        return cls(cursors, results, *record.get("loss", ()))

    def record(self, accelerator: Accelerator) -> dict[str, object]:
        return {"cursors": self.cursors, "results": self.results, "loss": (self._total(accelerator), self.updates)}

    def mean_loss(self, accelerator: Accelerator) -> float:
        return self._total(accelerator) / max(self.updates, 1)

    def take_losses(self, objectives: list[str], accelerator: Accelerator) -> dict[str, float]:
        """Each objective's mean since the last call, over all processes."""
        losses = [self.unlogged.pop(name, []) for name in objectives]
        table = torch.tensor([[sum(values), len(values)] for values in losses], device=accelerator.device)
        rows = zip(objectives, accelerator.reduce(table.float(), "sum").tolist(), strict=True)
        return {f"{name}_loss": total / count for name, (total, count) in rows if count}

    def _total(self, accelerator: Accelerator) -> float:
        return float(accelerator.reduce(torch.tensor(self.loss_sum, device=accelerator.device), "mean"))


def step_of(state: Path) -> int:
    number = re.fullmatch(r"checkpoint-([0-9]+)", state.name)
    return int(number[1]) if number else -1


def states_in(folder: Path) -> list[Path]:
    """Whoever wrote them, the latest first."""
    return sorted((path for path in folder.glob("checkpoint-*") if step_of(path) >= 0), key=step_of, reverse=True)


def latest_state(folder: Path, run: str | None = None) -> Path | None:
    """The last state that training can go on from. With `run`, only that run's count, and only if they are exact."""
    for state in states_in(folder):
        try:
            require_whole(state)
        except UserError as error:
            logger.warning("Passing over %s: %s", state.name, error)
            continue
        if read_json(state / TRAINER_STATE).get("global_step") != step_of(state):  # a copy that someone keeps
            continue
        if run is None or (read_record(state).get("run") == run and (state / SCHEDULER).exists()):
            return state
    return None


def read_record(state: Path) -> dict:
    """Empty for a state that Transformers' own Trainer saved."""
    record = read_json(state / STATE_RECORD) if (state / STATE_RECORD).exists() else {}
    require_known_version(record.get("format_version", STATE_VERSION), STATE_VERSION, state, "training state")
    return record


def require_whole(state: Path) -> None:
    if not (state / TRAINER_STATE).exists():
        raise UserError(f"{state} is not a whole training state: it has no {TRAINER_STATE}. Name a checkpoint-N.")
    for file in {*_needed_files(state), *(state / Path(name).name for name in read_record(state).get("files", []))}:
        if not _is_whole(file):
            raise UserError(f"{file} is missing or truncated. Copy it again, or resume from an earlier checkpoint.")


def require_free_states(folder: OwnedFolder, steps: range) -> None:
    """A stop saves at any update, so every one of `steps` must be free. Damaged files of ours make way."""
    for state in (state for state in states_in(folder.path) if step_of(state) in steps):
        ours = folder.recorded_files(under=state.name)
        if not ours and (state.is_file() or any(file.name != CARD for file in state.iterdir())):
            raise UserError(f"{state} already exists, and this run may save there. Move it, or choose another output.")
        for file in _needed_files(state):
            if f"{state.name}/{file.name}" in ours and not _is_whole(file):
                file.unlink()
        folder.require_free([*ours, *(f"{state.name}/{file.name}" for file in _needed_files(state))])


@contextmanager
def shared_draft(folder: OwnedFolder, saves: bool) -> Iterator[Path]:
    """One draft for all the processes. Where each machine has a process that `saves`, one for each machine."""
    with writing(folder.path), ExitStack() as held:
        drafts = on_every_process(lambda: held.enter_context(folder.draft()) if saves else None)
        yield [draft for draft in drafts[: rank_and_count()[0] + 1] if draft][-1]


def install_state(folder: OwnedFolder, drafted: Path, record: Mapping[str, object]) -> None:
    """`drafted` is a `checkpoint-N` in a draft of `folder`."""
    listing = {"format_version": STATE_VERSION, "files": [file.name for file in _needed_files(drafted)]}
    (drafted / STATE_RECORD).write_text(json_text({**listing, **record}), "utf-8")
    earlier = folder.recorded_files(under=drafted.name)
    folder.install(drafted.parent, last=f"{drafted.name}/{TRAINER_STATE}", stale=earlier)


def remove_states(folder: OwnedFolder, kept: list[Path]) -> None:
    for state in set(states_in(folder.path)).difference(kept):
        folder.remove([f"{state.name}/{TRAINER_STATE}", *folder.recorded_files(under=state.name)])


def rotate_states(folder: OwnedFolder, limit: int | None, step: int, best_step: int | None) -> None:
    """This update's state and the best one always stay. Those of a run that went further than this one go first."""
    if limit and limit > 0:
        ours = [state for state in states_in(folder.path) if folder.owns(f"{state.name}/{TRAINER_STATE}")]
        needed = [state for state in ours if step_of(state) in (step, best_step)]
        others = sorted((state for state in ours if state not in needed), key=lambda state: step_of(state) > step)
        remove_states(folder, kept=[*needed, *others[: max(limit - len(needed), 0)]])


def excuse_tied_weights(model: torch.nn.Module, found: tuple[list[str], list[str]]) -> None:
    """A hook for `load_state_dict`. A tied weight is saved once, so it is not missing."""
    missing, tied = found[0], getattr(model, "all_tied_weights_keys", {})
    missing[:] = [name for name in missing if name not in tied]


def _needed_files(state: Path) -> list[Path]:
    return sorted(file for file in state.glob("*") if re.fullmatch(STATE_FILES, file.name))


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
            return True
        return bool(read_json(file)) if file.suffix == ".json" else zipfile.is_zipfile(file)
    except (*MISTAKES, SafetensorError):
        return False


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
    """Around any `trainer.train()`: Ctrl-C or SIGTERM ends it once the update in progress is made and saved."""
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
