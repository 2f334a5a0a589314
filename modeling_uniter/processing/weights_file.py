"""The tensors of a PyTorch or safetensors file, read without running anything in it."""

import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file

from .errors import UserError
from .model_names import model_folder

_WRAPPERS = ("model_state", "model", "state_dict", "model_state_dict")
# Training frameworks save their settings beside the weights, as objects of these.
_SETTINGS_TYPES = re.compile(
    r"(omegaconf|mmf|fairseq|argparse|typing|collections|numpy)\..*|builtins\.(dict|list|int|float|str)"
)
_TEXT = re.compile(rb"(?!c[\w.]+\n\w+\n)(?!\x80)[^\x00-\x08]*")  # a pickle begins with its protocol, or with a class


class _Inert:
    """Stands in for a pickled settings object, so that none of its code is imported or run."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def weights_file(name: str, revision: str | None) -> Path:
    """The file itself, or that of a folder or Hub model."""
    if (place := model_folder(name, revision, needs=(), weights=True)).is_file():
        return place
    return safe if (safe := place / "model.safetensors").exists() else place / "pytorch_model.bin"


def read_weights(path: Path, name: str) -> dict[str, torch.Tensor]:
    with path.open("rb") as file:
        start = file.read(200)
    if _TEXT.fullmatch(start):
        raise UserError(
            f"{name} is a failed download: it holds text, such as an error page or a Git LFS pointer, in place of "
            f"weights ({start[:60].decode(errors='replace').strip()!r}). Download it again."
        )
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        named = (
            torch.serialization.get_unsafe_globals_in_checkpoint(path)
            if zipfile.is_zipfile(path)
            else ["argparse.Namespace"]
        )
        stand_ins: list[Callable[..., object] | tuple[Callable[..., object], str]] = [
            (_Inert, kind) for kind in named if _SETTINGS_TYPES.fullmatch(kind)
        ]
        with torch.serialization.safe_globals(stand_ins):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{name} is not a plain PyTorch file of tensors, and opening anything else could run code. "
            f"If you trust it, load it yourself and save only its state dictionary."
        ) from error
    except Exception as error:  # a damaged file fails anywhere inside the readers
        raise UserError(f"{name} is truncated or is not a checkpoint ({error!r:.120}). Download it again.") from error
    return named_tensors(content, name)


def named_tensors(content: object, name: str) -> dict[str, torch.Tensor]:
    while isinstance(content, Mapping) and (
        inner := [content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)]
    ):
        content = inner[0]
    items = content.items() if isinstance(content, Mapping) else []
    if not (state := {str(key): value for key, value in items if isinstance(value, torch.Tensor)}):
        raise UserError(f"{name} holds no named tensors, so it is not a checkpoint.")
    return state
