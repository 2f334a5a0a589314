"""The `checkpoint-N` folders of a run: which are whole, which are ours, and which go when there are too many."""

import logging
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import json_text, read_json, require_known_version, writing
from ..runtime.outputs import CARD, OwnedFolder
from ..runtime.processes import on_every_process, rank_and_count

logger = logging.getLogger(__name__)

STATE_RECORD, STATE_VERSION = "resume.json", 1
TRAINER_STATE, SCHEDULER = "trainer_state.json", "scheduler.pt"
STATE_FILES = (
    r"trainer_state\.json|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|(optimizer|pytorch_model_fsdp)\.bin"
    r"|(model(-\d+-of-\d+)?|adapter_model|best)\.safetensors"
)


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
