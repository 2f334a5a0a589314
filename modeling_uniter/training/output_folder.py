"""A run's output folder: which run it belongs to, and what may be replaced in it."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoints.card_text import CARD
from ..runtime.errors import UserError
from ..runtime.files import PathLike, flush_to_disk, read_json, require_fields, require_known_version, write_json
from ..runtime.identity import digest
from .states import latest_state

MODEL_FILES = ("config.json", "model*.safetensors*", "adapter_*")
STATE_FOLDERS = ("checkpoint-*",)
RUN, RUN_VERSION, RESULTS = "run.json", 1, "results.json"
# These do not shape the weights, so they may change when a run goes on.
_FREE_OPTIONS = (
    *("output_dir", "resume_from_checkpoint", "disable_tqdm", "report_to", "run_name", "project", "push_to_hub"),
    *("log_", "logging_", "save_", "dataloader_", "hub_", "ddp_", "use_cpu", "eval_batch_tokens", "torch_compile"),
    *("gradient_checkpointing", "activation_checkpointing"),
)


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _remove(paths: Sequence[Path]) -> None:
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def check_output(folder: Path, may_replace: bool, adapter_base: PathLike | None) -> None:
    found = _matching(folder, (*MODEL_FILES, *STATE_FOLDERS))
    if found and adapter_base and Path(adapter_base).resolve() in [path.resolve() for path in (folder, *found)]:
        raise UserError(f"An adapter needs its base {adapter_base}, which it would replace. Change --output-dir.")
    if found and not may_replace:
        raise UserError(
            f"{folder} already holds a model or checkpoints. Choose another --output-dir, continue with "
            f"--resume-from-checkpoint {folder}/checkpoint-N, or replace them with --overwrite."
        )


def install_model(draft: Path, folder: Path) -> None:
    """Move a saved model over any earlier one. `config.json` marks a model, so it goes first and comes last."""
    (draft / CARD).unlink(missing_ok=True)  # it is written in place, where a user's own README is seen and kept
    files = sorted(draft.iterdir(), key=lambda file: file.name == "config.json")
    for file in files:
        flush_to_disk(file)
    _remove(_matching(folder, (*MODEL_FILES, RESULTS)))
    for file in files:
        file.replace(folder / file.name)
    draft.rmdir()


def identity_of(options: Mapping[str, Any]) -> dict[str, str]:
    """Hashes, so that no path or long list is kept."""
    shaping = {name: value for name, value in options.items() if not name.startswith(_FREE_OPTIONS)}
    return {name: digest(json.dumps(value, default=str))[:16] for name, value in sorted(shaping.items())}


@dataclass
class RunFolder:
    """Decides between starting, resuming and refusing, by comparing this run with the one in `run.json`."""

    path: Path
    options: dict[str, str]
    overwrite: bool
    resume: Any  # a state's folder, True for the latest, or None
    inputs: dict[str, str] | None = None  # of the data and the start, once they are read

    @property
    def run_id(self) -> str:
        return digest(self.options, self.inputs)

    def _earlier(self) -> dict[str, Any]:
        """The record of the folder's run, if that is this one."""
        record = read_json(self.path / RUN) if (self.path / RUN).exists() else {}
        if not isinstance(record, dict) or record.get("format") != "uniter-run":
            check_output(self.path, self.overwrite or bool(self.resume), None)
            return {}
        require_known_version(record.get("format_version"), RUN_VERSION, self.path, "run")
        require_fields(
            record, {"options": dict, "inputs": dict, "finished": bool, "resumed_from": object}, self.path / RUN
        )
        then = record["options"] | (record["inputs"] if self.inputs else {})
        now = self.options | (self.inputs or {})
        changed = [name for name in now | then if now.get(name) != then.get(name)]
        if changed and not (self.overwrite or self.resume) and _matching(self.path, (*MODEL_FILES, *STATE_FOLDERS)):
            names = ", ".join(name if " " in name else f"--{name.replace('_', '-')}" for name in changed)
            going_on = "" if self.inputs else ", go on under the new options with --resume-from-checkpoint true"
            raise UserError(
                f"{self.path} holds {'a finished' if record['finished'] else 'an unfinished'} run that differs from "
                f"this one in {names}. Choose another --output-dir{going_on}, or replace it with --overwrite."
            )
        return {} if changed else record

    def stored_result(self) -> dict[str, Any] | None:
        """The result of this very run, if it is finished. Another run's folder is refused."""
        earlier = self._earlier()
        is_repeat = not self.overwrite and self.resume in (None, True, earlier.get("resumed_from"))
        is_there = (self.path / RESULTS).exists() and (self.path / "config.json").exists()
        return (
            read_json(self.path / RESULTS)
            if self.inputs and earlier.get("finished") and is_repeat and is_there
            else None
        )

    def state_to_resume(self) -> Path | None:
        earlier = self._earlier()
        is_repeat = earlier and self.resume in (None, True, earlier["resumed_from"])
        if is_repeat and not (earlier["finished"] and self.overwrite):
            if own := latest_state(self.path, self.run_id):
                return own
            if self.resume is True:
                return latest_state(self.path)
        if self.resume is True:
            if (latest := latest_state(self.path)) is None:
                check_output(self.path, self.overwrite, None)
            return latest
        return Path(self.resume) if self.resume else None

    def begin(self, from_the_start: bool) -> None:
        if from_the_start:  # Trainer would take an earlier run's states for this one's
            _remove(_matching(self.path, STATE_FOLDERS))
        self._write(finished=False)

    def finish(self, result: Mapping[str, Any]) -> None:
        write_json(self.path / RESULTS, result)
        self._write(finished=True)

    def _write(self, finished: bool) -> None:
        record = {"format": "uniter-run", "format_version": RUN_VERSION, "finished": finished}
        write_json(
            self.path / RUN, record | {"resumed_from": self.resume, "options": self.options, "inputs": self.inputs}
        )
