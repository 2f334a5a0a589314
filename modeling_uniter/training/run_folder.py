"""A run's output folder: which run it holds, and so whether a command starts, resumes, returns or is refused."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from ..checkpoints.hub_files import CONFIG
from ..runtime.errors import refusals_as_mistakes
from ..runtime.files import PathLike, read_json, require_known_version
from ..runtime.identity import Identity, changed_parts, digest, identity_of
from .checkpoint_folder import RESULTS, RUN, RUN_FORMAT, checkpoint_folder, holds_run, holds_weights, require_room
from .run_identity import OtherRun, options_identity
from .states import TRAINER_STATE, latest_state, remove_states, require_free_states, step_of

RUN_VERSION = 2
_GONE = ("centred_boxes", "answer_epochs")
TASK = "the task"  # the first release did not record it, which tells its runs from later ones


@dataclass
class _Record:
    finished: bool
    resumed_from: bool | str | None
    options: Identity
    inputs: Identity
    format_version: int = RUN_VERSION


def _read_record(folder: Path) -> _Record | None:
    if not holds_run(folder):
        return None
    content = read_json(folder / RUN)
    require_known_version(content.get("format_version"), RUN_VERSION, folder, "run")
    with refusals_as_mistakes(f"{folder / RUN} is damaged"):
        return TypeAdapter(_Record).validate_python(content)


def took_the_first_starter(folder: Path, overwrite: bool) -> bool:
    """To the run in this folder, if it goes on, `starter` means version 1."""
    record = _read_record(folder)
    return record is not None and record.format_version == 1 and not overwrite


class RunFolder:
    """Compares this run with the one in `run.json`.

    Args:
        resume: A state's folder, True for the latest, or None.
        models: Those that the run reads.
    """

    def __init__(self, path: Path, overwrite: bool, resume: bool | str | None, models: Iterable[PathLike]) -> None:
        self.path, self.overwrite, self.resume, self.models = path, overwrite, resume, list(models)
        self.options: Identity = {}
        self.inputs: Identity = {}  # once the data is read

    def continues_first_release(self) -> bool:
        """Such a run goes on with the rows, the split and the digests that it began with."""
        folder = Path(self.resume).parent if isinstance(self.resume, str) else self.path
        record = _read_record(folder)
        if record is None or TASK in record.inputs:
            return False
        return bool(self.resume) or (not self.overwrite if record.finished else latest_state(folder) is not None)

    def set_options(self, options: Mapping[str, object], first_release: bool) -> None:
        self.options, self.inputs = options_identity(options), {}
        if first_release and (earlier := _read_record(self.path)):
            # The last state was kept unasked, and some options are gone.
            if options.get("load_best_model_at_end") is False and "load_best_model_at_end" not in earlier.options:
                del self.options["load_best_model_at_end"]
            self.options |= {name: value for name, value in earlier.options.items() if name in _GONE}
            self.options = dict(sorted(self.options.items()))

    def set_inputs(self, inputs: Mapping[str, object]) -> None:
        self.inputs = identity_of(inputs)

    @property
    def run_id(self) -> str:
        return digest(self.options, self.inputs)

    def same_run(self) -> _Record | None:
        """The record of the folder's run, if that is this one as far as is known. Another is refused, unless asked."""
        if (record := _read_record(self.path)) is None:
            return None
        changed = changed_parts(record.options | (record.inputs if self.inputs else {}), self.options | self.inputs)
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
        if is_own and (state := latest_state(self.path, self.run_id)):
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
        version = 1 if took_the_first_starter(self.path, self.overwrite) else RUN_VERSION
        record = asdict(_Record(finished, self.resume, self.options, self.inputs, version)) | dict(provenance)
        checkpoint_folder(self.path).write_json(RUN, {"format": RUN_FORMAT} | record)
