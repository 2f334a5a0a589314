"""The `checkpoint-N` folders of a run. Each gets its name only once it is whole."""

import logging
import re
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..runtime.errors import UserError
from ..runtime.files import flush_to_disk, read_json, require_known_version, write_json

logger = logging.getLogger(__name__)

RECORD, RECORD_VERSION = "resume.json", 1
DRAFTS = ".saving"
TRAINER_STATE, SCHEDULER = "trainer_state.json", "scheduler.pt"
_TORCH_FILES = ("*.pt", "*.pth", "optimizer.bin", "pytorch_model*.bin")


def _needed_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in (*_TORCH_FILES, "*.safetensors", TRAINER_STATE) for file in folder.glob(pattern))


def commit_state(draft: Path, target: Path, record: dict[str, Any]) -> None:
    files = [file.name for file in _needed_files(draft)]
    write_json(draft / RECORD, {"format_version": RECORD_VERSION, "files": files} | record)
    for file in filter(Path.is_file, draft.rglob("*")):
        flush_to_disk(file)
    if target.exists():  # the run went back to an earlier state; this one goes with the drafts
        target.rename(draft.with_name("replaced"))
    draft.rename(target)


def read_record(folder: Path) -> dict[str, Any]:
    """Empty for a state that Transformers' own Trainer, or an earlier release, saved."""
    record = read_json(folder / RECORD) if (folder / RECORD).exists() else {}
    require_known_version(record.get("format_version", RECORD_VERSION), RECORD_VERSION, folder, "training state")
    return record


def require_whole(folder: Path) -> None:
    if not (folder / TRAINER_STATE).exists():
        raise UserError(f"{folder} is not a whole training state: it has no {TRAINER_STATE}. Name a checkpoint-N.")
    for file in {*_needed_files(folder), *(folder / Path(name).name for name in read_record(folder).get("files", []))}:
        if not _is_whole(file):
            raise UserError(f"{file} is missing or truncated. Copy it again, or resume from an earlier checkpoint.")


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
            return True
        return bool(read_json(file)) if file.suffix == ".json" else zipfile.is_zipfile(file)
    except (ValueError, OSError, SafetensorError):
        return False


def step_of(folder: Path) -> int:
    number = re.fullmatch(r"checkpoint-(\d+)", folder.name)
    return int(number[1]) if number else -1


def latest_state(folder: Path, run: str | None = None) -> Path | None:
    """The last state that training can go on from. With `run`, only that run's count, and only if they are exact."""
    for state in sorted((path for path in folder.glob("checkpoint-*") if step_of(path) >= 0), key=step_of)[::-1]:
        try:
            require_whole(state)
        except ValueError as error:
            logger.warning("Passing over %s: %s", state.name, error)
            continue
        if run is None or (read_record(state).get("run") == run and (state / SCHEDULER).exists()):
            return state
    return None
