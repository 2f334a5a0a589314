"""A run's folder: its `checkpoint-N` states, and whether a command starts, resumes, returns or is refused."""

import logging
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.dynamic_module_utils import get_relative_import_files

from ..checkpoints.hub_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, CURVES, PROCESSOR, RUN, WEIGHTS
from ..checkpoints.starter import VERSION
from ..data.sampling import Cursor
from ..model.additions import CARRIED_AS, WITH_ADDITIONS, UniterConfig
from ..runtime.errors import MISTAKES, UserError, refusals_as_mistakes
from ..runtime.files import (
    CARD,
    RECORD,
    Identity,
    OwnedFolder,
    PathLike,
    changed_parts,
    digest,
    identity_of,
    json_text,
    read_json,
    require_known_version,
    writing,
)
from ..runtime.processes import gather, on_every_process, rank_and_count, stops_deferred
from ..tasks.task import Metrics
from .arguments import DEFAULT_RECIPE, flag

logger = logging.getLogger(__name__)

STATE_RECORD, STATE_VERSION = "resume.json", 2
TRAINER_STATE, SCHEDULER = "trainer_state.json", "scheduler.pt"
STATE_FILES = (
    r"trainer_state\.json|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|(optimizer|pytorch_model_fsdp)\.bin"
    r"|(model(-\d+-of-\d+)?|adapter_model|best)\.safetensors"
)
RUN_FORMAT, RUN_VERSION, RESULTS = "uniter-run", 2, "results.json"
_MODEL_FILES = (CONFIG, WEIGHTS, ADAPTER_CONFIG, ADAPTER_WEIGHTS)
_OTHER_FILES = (PROCESSOR, "tokenizer.json", "tokenizer_config.json", "training_args.bin", CURVES)
_FORMAT_1_CARD = "<!-- Written by modeling_uniter"
_PACKAGE = Path(__file__).parent.parent
# These do not shape the weights, so they may change when a run goes on.
_FREE_OPTIONS = (
    *("output_dir", "resume_from_checkpoint", "disable_tqdm", "report_to", "run_name", "project", "push_to_hub"),
    *("log_", "logging_", "save_", "dataloader_", "hub_", "ddp_", "use_cpu", "eval_batch_tokens", "torch_compile"),
    *("gradient_checkpointing", "activation_checkpointing"),
)
TASK, ANSWERS = "the task", "the answer list"  # among a run's inputs
_GONE_OPTIONS = ("centred_boxes", "answer_epochs")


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

    def record(self) -> dict[str, object]:
        return {"cursors": self.cursors, "results": self.results, "loss": (fmean(gather(self.loss_sum)), self.updates)}

    def mean_loss(self) -> float:
        return fmean(gather(self.loss_sum)) / max(self.updates, 1)

    def take_losses(self) -> dict[str, float]:
        """Each objective's mean since the last call, over all processes, which take the same objectives."""
        every, self.unlogged = gather(self.unlogged), defaultdict(list)
        return {f"{name}_loss": fmean(fmean(own[name]) for own in every) for name in sorted(every[0])}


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


def checkpoint_folder(path: PathLike, models: Iterable[PathLike | None] = ()) -> OwnedFolder:
    """`models` are those that the work reads. Their files are never replaced; their subfolders may be written to."""
    inputs = [[model] if Path(model).is_file() else _files_in(Path(model)) for model in models if model]
    folder = OwnedFolder(path, "checkpoint", inputs)
    if holds_run(folder.path):
        folder.adopt(RUN, lambda: _unrecorded_files(folder.path))
    elif not (folder.path / RECORD).exists() and _holds_model(folder.path) and _has_format_1_card(folder.path):
        folder.adopt(CONFIG, lambda: _unrecorded_files(folder.path))
    return folder


def require_room(folder: OwnedFolder, overwrite: bool) -> None:
    """Refuse, before any work, a folder in which a model could not be saved."""
    code = [file.name for part in ("model", "processing") for file in (_PACKAGE / part).glob("[a-z]*.py")]
    folder.require_free([*_MODEL_FILES, *_OTHER_FILES, *code, f"{CARRIED_AS}.py", f"{WITH_ADDITIONS}.py"])
    if not overwrite and holds_weights(folder):
        raise UserError(f"{folder.path} already holds a model. Choose another --output-dir, or add --overwrite.")


def holds_run(folder: Path) -> bool:
    return _says(folder / RUN, "format", RUN_FORMAT)


def holds_weights(folder: OwnedFolder) -> bool:
    return any(Path(name).name == CONFIG for name in folder.recorded_files())


def install_model(folder: OwnedFolder, draft: Path, same_run: bool = False) -> None:
    """Put a saved model in the place of any earlier one, which takes its run's record and states with it."""
    stale = folder.recorded_files()
    if same_run:
        stale = [name for name in stale if "/" not in name and name not in (RUN, TRAINER_STATE)]
    folder.install(draft, last=CONFIG, stale=stale)
    if (folder.path / CARD).exists() and not folder.owns(CARD):
        logger.warning("%s may be your own work, so it stays. Delete it to get this model's card.", folder.path / CARD)


def _files_in(folder: Path) -> list[Path]:
    return [file for file in folder.glob("*") if file.is_file()]


def _says(file: Path, key: str, value: object) -> bool:
    with suppress(*MISTAKES):
        return isinstance(content := read_json(file), dict) and content.get(key) == value
    return False


def _holds_model(folder: Path) -> bool:
    return _says(folder / CONFIG, "model_type", UniterConfig.model_type)


def _has_format_1_card(folder: Path) -> bool:
    return (folder / CARD).is_file() and _FORMAT_1_CARD.encode() in (folder / CARD).read_bytes()


def _unrecorded_files(folder: Path) -> Iterator[str]:
    """What a run of format 1 wrote. One that had not saved its model yet had left the user's files of those names."""
    if _holds_model(folder):
        yield from _saved_files(folder)
        if _says(folder / RUN, "finished", True):
            yield from (RESULTS, TRAINER_STATE)
    for state in states_in(folder):
        if (state / STATE_RECORD).is_file():
            progress = [file.name for file in _files_in(state) if re.fullmatch(STATE_FILES, file.name)]
            yield from (f"{state.name}/{name}" for name in (*_saved_files(state), *progress, STATE_RECORD, CARD))


def _saved_files(folder: Path) -> Iterator[str]:
    yield from (*_MODEL_FILES, *_OTHER_FILES)
    for config in (CONFIG, PROCESSOR):
        with suppress(*MISTAKES):
            for target in read_json(folder / config).get("auto_map", {}).values():
                yield (code := folder / f"{target.partition('.')[0]}.py").name
                yield from (Path(file).name for file in get_relative_import_files(code))


class OtherRun(UserError):
    """The output folder holds a run that differs from this one in the parts named by `changed`."""

    def __init__(self, folder: Path, finished: bool, changed: list[str], remedy: str = "") -> None:
        self.changed = [name if " " in name else flag(name) for name in changed]
        super().__init__(
            f"{folder} holds {'a finished' if finished else 'an unfinished'} run that differs from this one in "
            f"{', '.join(self.changed)}. Choose another --output-dir{remedy}, or replace it with --overwrite."
        )


def options_identity(options: Mapping[str, object]) -> Identity:
    return identity_of({name: value for name, value in options.items() if not name.startswith(_FREE_OPTIONS)})


@dataclass
class Defaults:
    """What a command means where it says nothing. A run keeps those that it began with."""

    starter_version: int = VERSION
    recipe: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    splits: dict[str, Any] = field(default_factory=dict)  # arguments of `SplitPlan.of`
    saves_best: bool = False  # the best weights are a state of their own, as under Trainer


@dataclass
class _Record:
    finished: bool
    resumed_from: bool | str | None
    options: Identity
    inputs: Identity
    id: str = ""  # its states bear it
    defaults: Defaults = field(default_factory=Defaults)
    format_version: int = RUN_VERSION


def _read_record(folder: Path) -> _Record | None:
    if not holds_run(folder):
        return None
    content = read_json(folder / RUN)
    require_known_version(content.get("format_version"), RUN_VERSION, folder, "run")
    with refusals_as_mistakes(f"{folder / RUN} is damaged"):
        record = TypeAdapter(_Record).validate_python(content)
    record.id = record.id or digest(record.options, record.inputs)
    return record if record.format_version == RUN_VERSION else _migrated(record)


def _migrated(record: _Record) -> _Record:
    """A record of format 1 left its defaults unsaid. One that lacks the task is from before tables were split."""
    options = {name: value for name, value in record.options.items() if name not in _GONE_OPTIONS}
    if TASK in record.inputs:
        return replace(record, options=options, defaults=Defaults(starter_version=1))
    last = {} if "metric_for_best_model" in options else {"load_best_model_at_end": False}
    splits = {"ignore_splits": True, "by_appearance": True, "allow_overlap": True, "list_separator": "none"}
    inputs = record.inputs | {ANSWERS: options.pop("answers", identity_of({ANSWERS: None})[ANSWERS])}
    defaults = Defaults(1, DEFAULT_RECIPE, last, splits, saves_best=not last)
    return replace(record, options=identity_of(last) | options, inputs=inputs, defaults=defaults)


def defaults_of(folder: Path, overwrite: bool, resume: bool | str | None) -> Defaults:
    """Those of the run that a command would go on with, or else today's."""
    folder = Path(resume).parent if isinstance(resume, str) else folder
    goes_on = ((folder / CONFIG).exists() or states_in(folder)) and (resume or not overwrite)
    return record.defaults if goes_on and (record := _read_record(folder)) else Defaults()


@dataclass
class RunFolder:
    """Compares this run with the one in `run.json`."""

    path: Path
    overwrite: bool
    resume: bool | str | None  # a state's folder, or True for the latest
    defaults: Defaults
    models: Sequence[PathLike] = ()  # those that the run reads
    options: Identity = field(default_factory=dict)
    inputs: Identity = field(default_factory=dict)  # once the data is read
    former_inputs: Identity = field(default_factory=dict)  # some of the same, as the oldest records digested them

    def run_id(self) -> str:
        return record.id if (record := self.same_run()) else digest(self.options, self.inputs)

    def same_run(self) -> _Record | None:
        """The record of the folder's run, if that is this one as far as is known. Another is refused, unless asked."""
        if (record := _read_record(self.path)) is None:
            return None
        known = {name: (its, self.former_inputs.get(name)) for name, its in self.inputs.items()}
        changed = changed_parts(record.options, self.options)
        changed += [name for name, its in record.inputs.items() if name in known and its not in known[name]]
        if changed and not (self.overwrite or self.resume) and holds_weights(checkpoint_folder(self.path)):
            going_on = "" if self.inputs else ", go on under the new options with --resume-from-checkpoint true"
            raise OtherRun(self.path, record.finished, changed, going_on)
        return None if changed else record

    def stored_result(self) -> dict[str, object] | None:
        """The figures of this run, if it is finished. Otherwise it refuses a folder that the run could not end in."""
        record = self.same_run()
        is_there = (self.path / RESULTS).exists() and (self.path / CONFIG).exists()
        if record and record.finished and is_there and self._repeats(record) and not self.overwrite:
            return read_json(self.path / RESULTS)
        folder = checkpoint_folder(self.path, self.models)
        folder.require_free([RUN, RESULTS, TRAINER_STATE])
        goes_on = isinstance(self.resume, str) or (self.resume and latest_state(self.path))
        require_room(folder, self.overwrite or holds_run(self.path) or bool(goes_on))
        return None

    def state_to_resume(self) -> Path | None:
        record = self.same_run()
        is_own = record and self._repeats(record) and not (record.finished and self.overwrite)
        if record and is_own and (state := latest_state(self.path, record.id)):
            return state
        return latest_state(self.path) if self.resume is True else Path(self.resume) if self.resume else None

    def begin(self, state: Path | None, updates: int, provenance: Mapping[str, object]) -> None:
        folder = checkpoint_folder(self.path, self.models)
        require_free_states(folder, range(max(step_of(state), 0) + 1 if state else 1, updates + 1))
        if state is None:
            remove_states(folder, kept=[])
        self._write(False, provenance)

    def finish(self, result: Mapping[str, object], provenance: Mapping[str, object]) -> None:
        checkpoint_folder(self.path).write_json(RESULTS, result)
        self._write(True, provenance)

    def _repeats(self, record: _Record) -> bool:
        return self.resume in (None, True, record.resumed_from)

    def _write(self, finished: bool, provenance: Mapping[str, object]) -> None:
        record = asdict(_Record(finished, self.resume, self.options, self.inputs, self.run_id(), self.defaults))
        checkpoint_folder(self.path).write_json(RUN, {"format": RUN_FORMAT, **record, **provenance})
