"""A folder that holds a trained model as an owned output, beside whatever else its user keeps there."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files

from ..checkpoints.hub_files import ADAPTER_CONFIG, CONFIG, CURVES, PROCESSOR
from ..model.additions import CARRIED_AS, WITH_ADDITIONS, UniterConfig
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import PathLike, read_json
from ..runtime.outputs import CARD, RECORD, OwnedFolder
from .states import STATE_FILES, STATE_RECORD, TRAINER_STATE, states_in

logger = logging.getLogger(__name__)

RUN, RESULTS = "run.json", "results.json"
RUN_FORMAT = "uniter-run"
_MODEL_FILES = (CONFIG, "model.safetensors", ADAPTER_CONFIG, "adapter_model.safetensors")
_OTHER_FILES = (PROCESSOR, "tokenizer.json", "tokenizer_config.json", "training_args.bin", CURVES)
_FORMAT_1_CARD = "<!-- Written by modeling_uniter"
_PACKAGE = Path(__file__).parent.parent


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
