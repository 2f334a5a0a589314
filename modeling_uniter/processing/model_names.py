"""From a model's name to its revision, its folder and its tensors, with no needless request and running nothing."""

import glob
import hashlib
import os
import pickle
import re
import time
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, Self, TypedDict, Unpack

import torch
from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from safetensors.torch import load_file
from transformers import PreTrainedConfig
from transformers.utils import logging

from .errors import UserError

logger = logging.get_logger(__name__)

UNTRAINED, BY_CONTENT = "untrained:", "sha256-"
MODEL_FILES = ("*config.json", "*.safetensors", "*model*.bin", "*.pt", "*.pth", "*.onnx")
# What these names mean where no revision is given. The starter was made with the first three.
COMMITS = {
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
}
CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
SMALL_FILES = ("*.json", "*.txt", "*.model", "README.md", "curves.png")
# A repository may hold the same weights in several forms. The first that it has is fetched, in shards or as one file.
WEIGHT_FORMS = (
    ("model.safetensors", "adapter_model.safetensors", "model-*.safetensors"),
    ("pytorch_model.bin", "adapter_model.bin", "pytorch_model-*.bin"),
    ("model.onnx", "*_vectors.onnx", "*.onnx.data"),
)
ANSWER_SECONDS, SILENT_SECONDS = 3, 60  # where there is a cached copy: the wait for the Hub, and the pause after none
_silent_until: dict[str, float] = {}

_WRAPPERS = ("model_state", "model", "state_dict", "model_state_dict")
# Training frameworks save their settings beside the weights, as objects of these.
_SETTINGS_TYPES = re.compile(
    r"(omegaconf|mmf|fairseq|argparse|typing|collections|numpy)\..*|builtins\.(dict|list|int|float|str)"
)
_TEXT = re.compile(rb"(?!c[\w.]+\n\w+\n)(?!\x80)[^\x00-\x08]*")  # a pickle begins with its protocol, or with a class


class HubOptions(TypedDict, total=False):
    token: str | bool | None
    cache_dir: str | None
    local_files_only: bool


class BackboneName(NamedTuple):
    """`[untrained:]MODEL[:LAYER]`. One text says all, so that what was probed can be given to an extractor."""

    model: str
    layer: int | None = None
    untrained: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        if os.path.exists(text):
            return cls(text)
        model, layer = text.removeprefix(UNTRAINED), None
        if not os.path.exists(model) and (parts := re.fullmatch(r"(.+):(-?\d+)", model)):
            model, layer = parts[1], int(parts[2])
        return cls(model, layer, text.startswith(UNTRAINED))

    def at(self, model: object) -> str:
        """The whole name, with the model in another place."""
        return UNTRAINED * self.untrained + str(model) + ("" if self.layer is None else f":{self.layer}")


def is_by_content(revision: object) -> bool:
    return isinstance(revision, str) and revision.startswith(BY_CONTENT)


def content_revision(path: Path) -> str:
    """Of a file, or of a folder's weights and configs. Their own place and name do not count."""
    files = sorted(file for pattern in MODEL_FILES for file in path.glob(pattern)) if path.is_dir() else [path]
    whole = hashlib.sha256()
    for file in files:
        if file == path or not file.name.startswith("."):
            with file.open("rb") as stream:
                whole.update(hashlib.file_digest(stream, "sha256").digest())
    return BY_CONTENT + whole.hexdigest()[:24]


def exact_revision(name: str, revision: str | None) -> str:
    """What tells these weights from all others, which the name of a branch does not."""
    if is_by_content(revision):
        return str(revision)
    return content_revision(Path(name)) if os.path.exists(name) else model_folder(name, revision).name


def pinned(setting: str, text: str, revision: str | None) -> tuple[str, str | None]:
    """A name and a revision that find the same weights later, from any directory."""
    name = BackboneName.parse(text)
    if os.path.exists(name.model):
        found = content_revision(Path(name.model))
        if is_by_content(revision) and found != revision:
            raise UserError(
                f"The {setting} {name.model} is not the one that made these features: its files have changed. "
                f"Put back the earlier ones, or extract and train again."
            )
        return name.at(os.path.abspath(name.model)), found
    if (revision := revision or COMMITS.get(name.model)) and not os.path.isabs(name.model):
        return text, revision
    try:
        return text, model_folder(name.model).name
    except OSError as error:
        raise FileNotFoundError(
            f"No such folder or file as the {setting} '{name.model}', and no Hub model of that name can be reached. "
            f"Put it back if it has moved, or give --{setting} FILE or a folder."
        ) from error


def model_folder(
    name: str,
    revision: str | None = None,
    needs: Collection[str] = (CONFIG,),
    weights: bool = False,
    subfolder: str | None = None,
    **hub: Unpack[HubOptions],
) -> Path:
    """A local model as it is, or a Hub model's folder in the cache. Libraries that are given it make no request.

    Args:
        needs: The small files that the caller reads, if the model has them. All others are fetched with them.
        weights: The caller reads the weights too.
    """
    if os.path.exists(name):
        return Path(name, subfolder or "")
    inside = f"{Path(subfolder).as_posix()}/" if subfolder else ""

    def wanted(files: list[str]) -> list[str]:
        level = [file for file in files if file.startswith(inside) and "/" not in file.removeprefix(inside)]
        small, *forms = (
            [file for file in level if any(fnmatch(file.removeprefix(inside), pattern) for pattern in patterns)]
            for patterns in (SMALL_FILES, *WEIGHT_FORMS)
        )
        return small + next(filter(None, forms), []) * weights

    def is_whole(snapshot: Path) -> bool:  # only the Hub's list tells whether every shard is there
        return not weights or any((snapshot / inside / file).exists() for form in WEIGHT_FORMS for file in form)

    return hub_snapshot(name, wanted, revision, [inside + file for file in needs], is_whole, **hub) / inside


def model_type(model: str, revision: str | None = None) -> str | None:
    """None for a bare file of weights."""
    if os.path.isfile(model):
        return None
    return PreTrainedConfig.get_config_dict(model_folder(model, revision))[0].get("model_type", "")


def hub_snapshot(
    name: str,
    wanted: Callable[[list[str]], list[str]],
    revision: str | None = None,
    needs: Collection[str] = (),
    is_whole: Callable[[Path], bool] | None = None,
    repo_type: str = "model",
    **hub: Unpack[HubOptions],
) -> Path:
    """A cached commit costs no request. A branch costs one, never repeated, and is read from the cache if that fails.

    Args:
        wanted: Picks what to fetch from the repository's files.
        needs: Files that the cache must have, or know to be absent.
        is_whole: Whether a commit's folder has the rest.
    """
    revision = str(revision or COMMITS.get(name, constants.DEFAULT_REVISION))
    token, cache_dir = hub.get("token"), hub.get("cache_dir") or constants.HF_HUB_CACHE
    options: dict[str, Any] = {"repo_type": repo_type, "token": token, "cache_dir": cache_dir}
    try:
        repository = Path(cache_dir, repo_folder_name(repo_id=name, repo_type=repo_type))
    except HFValidationError:
        raise FileNotFoundError(f"No such folder: {name} does not exist.") from None
    is_commit, ref = bool(REGEX_COMMIT_HASH.fullmatch(revision)), repository / "refs" / revision
    cached = repository / "snapshots" / (ref.read_text() if ref.is_file() else revision)

    def unknown() -> list[str]:
        return [file for file in needs if not try_to_load_from_cache(name, file, cache_dir, revision, repo_type)]

    def fetch(file: str, revision: str) -> None:
        with suppress(Exception):  # the library notes an absent file in the cache, and raises
            hf_hub_download(name, file, revision=revision, **options)

    is_usable = cached.is_dir() and (is_whole is None or is_whole(cached))
    is_offline = hub.get("local_files_only") or constants.HF_HUB_OFFLINE
    is_silent = time.monotonic() < _silent_until.get(constants.ENDPOINT, 0)
    if (is_offline and cached.is_dir()) or (is_usable and (is_silent or (is_commit and not unknown()))):
        return cached
    asked, patience = time.monotonic(), ANSWER_SECONDS if is_usable else constants.HF_HUB_ETAG_TIMEOUT
    try:
        if is_offline:
            raise OSError("it is not cached, and requests are switched off")
        listing: Any = HfApi().repo_info(name, revision=revision, repo_type=repo_type, timeout=patience, token=token)
    except Exception as error:  # network and Hub errors share no base class
        if time.monotonic() - asked >= patience:
            _silent_until[constants.ENDPOINT] = time.monotonic() + SILENT_SECONDS
        if not cached.is_dir():
            raise _not_fetched(name, error) from error
        logger.warning(f"The Hub gives no answer for {name}, so its cached copy is used: commit {cached.name[:7]}.")
        return cached
    files = wanted([file.rfilename for file in listing.siblings or ()])
    if not files:
        raise _not_fetched(name, "it has none of the files that are needed")
    if cached.name != listing.sha or not all((cached / file).exists() for file in files):
        try:
            patterns = list(map(glob.escape, files))
            cached = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, **options))
        except Exception as error:
            raise _not_fetched(name, error) from error
        if is_commit and not ref.with_name(constants.DEFAULT_REVISION).exists():
            fetch(CONFIG, constants.DEFAULT_REVISION)  # so that other programs find these files by the name alone
    for file in unknown():
        fetch(file, cached.name)
    return cached


def _not_fetched(name: str, reason: object) -> FileNotFoundError:
    """A mistyped folder looks like a Hub name, and the Hub's errors do not mention folders."""
    first_line = str(reason).strip().partition("\n")[0]
    return FileNotFoundError(f"No such folder: {name}. Nor could it be fetched from the Hub: {first_line}")


def after_move(text: str, revision: str, holder: Path) -> str:
    """The name under which a local model is now found, if it has moved together with the checkpoint in `holder`."""
    name = BackboneName.parse(text)
    near = places_near(name.model, [holder := holder.absolute(), *holder.parents, Path.cwd()])
    places = filter(os.path.exists, dict.fromkeys([Path(name.model), *near]))
    return next((name.at(place) for place in places if content_revision(place) == revision), text)


def places_near(earlier: str, folders: Iterable[Path]) -> list[Path]:
    """Each end of the path that something had before a move, under each of these folders."""
    parts = PureWindowsPath(earlier).parts  # it splits at both kinds of slash
    return [folder.joinpath(*parts[start:]) for folder in folders for start in range(1, len(parts))]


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
