"""`uniter push` as a function. Only files that are written anew go up, so nothing else in a folder can leak."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx, validate_repo_id

from ..data.store import MANIFEST
from ..model.configuration_uniter import UniterConfig
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike, read_json
from .cards import derive_card
from .converting import convert_checkpoint
from .curves import CURVES
from .hub_files import ADAPTER_CONFIG, is_export, is_hub_name
from .loading import is_original, read_checkpoint
from .store_card import stage_store

logger = logging.getLogger(__name__)

# What an earlier push may have left that would be taken for part of this one.
REPLACED = r"adapter_[^/]*|model[^/]*\.safetensors[^/]*|(model|\w+_vectors)\.onnx[^/]*|curves\.png|regions-\w+\.arrow"

Files = dict[str, Path]  # by their names in the repository


def push_to_hub(
    source: PathLike,
    repo_id: str,
    *,
    private: bool | None = None,
    license: str | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    token: str | None = None,
) -> dict[str, Any]:
    """Publish a checkpoint, adapter, export or region store. One of the original's checkpoints is converted first.

    An adapter whose base is a local folder goes up merged. A store goes up as a dataset.

    Args:
        private: Make a new repository private, and refuse one that exists and is public.
        license: Its Hub identifier, such as `mit`, for the card.
        revision: The branch, which is made if it is new.
    """
    validate_repo_id(repo_id)
    is_url = bool(re.match("https?://", str(source)))
    if not (is_url or os.path.exists(source)):
        raise FileNotFoundError(f"{source} does not exist. Give a local checkpoint, adapter, export or store.")
    is_store = Path(source, MANIFEST).is_file()
    kind, api = "dataset" if is_store else "model", HfApi(token=token)
    with tempfile.TemporaryDirectory() as scratch, hub_errors(repo_id):
        if "/" not in repo_id:  # the card's snippet needs the whole name
            repo_id = f"{api.whoami()['name']}/{repo_id}"
        if not is_store and (is_url or is_original(source)):
            source = convert_checkpoint(source, Path(scratch, "converted"))["output_dir"]
        (staged := Path(scratch, "staged")).mkdir()
        files = (stage_store if is_store else stage)(Path(source), staged, repo_id, license=license)
        url = api.create_repo(repo_id, repo_type=kind, private=private, exist_ok=True)
        if private and not api.repo_info(repo_id, repo_type=kind).private:
            raise UserError(f"{repo_id} exists and is public. Make it private, or choose another name.")
        commit = upload(api, files, repo_id, revision, commit_message, kind)
    return {"repo_id": repo_id, "repo_type": kind, "url": str(url), "commit": commit.oid}


def stage(source: Path, folder: Path, repo_id: str, **metadata: Any) -> Files:
    """Write into `folder` all that others need of the checkpoint, and nothing more."""
    is_adapter = (source / ADAPTER_CONFIG).exists()
    if is_export(source):
        processor, copied = UniterProcessor.from_pretrained(source, trust_remote_code=False), ["*.onnx*", "config.json"]
    else:
        with torch.random.fork_rng(devices=[]):  # a run that pushes must draw the same numbers as one that does not
            checkpoint = read_checkpoint(source)
            if read_json(source / "config.json").get("model_type") != UniterConfig.model_type:
                raise UserError(f"{source} is not a UNITER checkpoint. Publish it with `hf upload`.")
            processor, copied = checkpoint.processor, []
            if is_adapter and is_hub_name(read_json(source / ADAPTER_CONFIG)["base_model_name_or_path"]):
                copied = [ADAPTER_CONFIG, "adapter_model.safetensors", "config.json"]
            else:
                checkpoint.whole().save_pretrained(folder)
    for path in (path for pattern in (*copied, CURVES) for path in source.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    processor.save_pretrained(folder)
    if local := [value for value in (processor.extractor or {}).values() if os.path.isabs(str(value))]:
        logger.warning("The extractor uses %s, so others can give this model regions, but not photos.", local[0])
    derive_card(
        source, folder, repo_id, "Its adapter is merged into the base." * (is_adapter and not copied), **metadata
    )
    return {path.name: path for path in folder.iterdir()}


def upload(
    api: HfApi, files: Files, repo_id: str, revision: str | None, message: str | None, kind: str = "model"
) -> CommitInfo:
    if revision not in (None, "main") and not str(revision).startswith("refs/pr"):
        api.create_branch(repo_id, branch=str(revision), repo_type=kind, exist_ok=True)
    earlier = [name for name in api.list_repo_files(repo_id, revision=revision, repo_type=kind) if name not in files]
    changes: list[Any] = [CommitOperationDelete(name) for name in earlier if re.fullmatch(REPLACED, name)]
    changes += [CommitOperationAdd(name, path) for name, path in sorted(files.items())]
    return api.create_commit(
        repo_id, changes, commit_message=message or f"Upload {kind}", revision=revision, repo_type=kind
    )


@contextmanager
def hub_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
        advice = (
            "Run `hf auth login` with a token that may write there." if refused else "The same command tries again."
        )
        raise OSError(f"{repo_id} could not be published: {str(error).strip()}\n{advice}") from error
