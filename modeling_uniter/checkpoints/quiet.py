"""Other libraries' reading of a checkpoint: without their reports, and with their errors as a user's mistakes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError

from safetensors import SafetensorError

from ..processing.dual_encoder import quietly
from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.files import PathLike, read_json


@contextmanager
def reading(name: PathLike, refusals: tuple[type[Exception], ...] = (ValueError, KeyError)) -> Iterator[None]:
    try:
        with quietly():
            yield
    except (SafetensorError, UnpicklingError, EOFError) as error:
        raise UserError(f"The weights of {name} are truncated or damaged ({error}). Copy them again.") from error
    except Exception:
        for file in Path(name).glob("*.json"):  # a cut one raises errors of several kinds, and few of them name it
            if file.name.startswith(("config", "token", "processor", "adapter", "model")):
                read_json(file)
        with refusals_as_mistakes(f"{name} cannot be loaded", refusals):
            raise
