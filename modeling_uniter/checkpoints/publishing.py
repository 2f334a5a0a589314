"""`uniter push` as a function. Only files that are written anew go up, so nothing else in a folder can leak."""

import logging
import os
import shutil
import tempfile
from pathlib import Path

import torch
from huggingface_hub import DatasetCard, DatasetCardData

from ..data.store import MANIFEST, RegionStore, store_files
from ..original.checkpoint_files import is_url
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from .card_parts import Card
from .card_text import describe_extractor
from .card_usage import TEMPLATES, requirements
from .cards import derive_card
from .converting import convert_checkpoint
from .deployment import MODEL, write_endpoint, write_space
from .hub_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARD, CONFIG, GRAPHS, is_export, is_hub_name
from .loading import is_original, read_checkpoint, read_config, read_processor, require_finished, require_none_lacking
from .merging import stated_base
from .repository import Files, Repository
from .starter import STARTER_TASKS, is_starter_name, starter

logger = logging.getLogger(__name__)


def push_to_hub(
    source: PathLike,
    repo_id: str,
    *,
    private: bool | None = None,
    license: str | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    token: str | None = None,
    task: str | None = None,
    space: bool = False,
) -> dict[str, str]:
    """Publish a checkpoint, adapter, export or region store. One of the original's checkpoints is converted first.

    Args:
        source: Its folder. An adapter whose base is a local folder goes up merged, and a store as a dataset.
        repo_id: The repository, such as `your-name/uniter-vqa`.
        private: Make a new repository private, and refuse one that exists and is public.
        license: Its Hub identifier, such as `mit`, for the card.
        revision: The branch, which is made if it is new.
        commit_message: By default "Upload model" or "Upload dataset".
        token: By default that of `hf auth login`.
        task: Which starter to publish, if `source` is `starter`: `retrieval` (the default), `referring` or `vqa`.
        space: Publish the page of `uniter serve` as a Space, with the model inside. The starter's has all its tasks.
    """
    is_whole_starter = is_starter_name(source) and task is None
    if is_starter_name(source):
        source = starter(task or STARTER_TASKS[0])
    elif task:
        raise UserError(f"--task chooses among the starters. {source} is published as it is.")
    if not (is_url(source) or os.path.exists(source)):
        raise FileNotFoundError(f"{source} does not exist. Give a local checkpoint, adapter, export or store.")
    require_finished(source)
    is_store = Path(source, MANIFEST).is_file()
    if space and (is_store or Path(source, "index.json").is_file()):
        raise UserError(f"A Space serves a model, and {source} is none. Stores and indexes hold what your photos show.")
    kind = "space" if space else "dataset" if is_store else "model"
    repository = Repository(repo_id, kind=kind, private=private, revision=revision, token=token)
    with tempfile.TemporaryDirectory() as staged, tempfile.TemporaryDirectory() as scratch:
        if not is_store and (is_url(source) or is_original(source)):
            convert_checkpoint(source, scratch)
            source = scratch
        if space:
            files = _stage_space(None if is_whole_starter else Path(source), Path(staged), repository.name)
        else:
            files = (_stage_store if is_store else stage)(Path(source), Path(staged), repository.name)
        commit = repository.publish(files, commit_message, license)
    return {"repo_id": repository.name, "repo_type": kind, "url": str(commit.repo_url), "commit": commit.oid}


def stage(source: Path, folder: Path, repo_id: str) -> Files:
    """Write into `folder` all that others need of the checkpoint, and nothing more."""
    _stage_model(source, folder, repo_id)
    write_endpoint(folder)
    return {path.name: path for path in sorted(folder.iterdir())}


def _stage_space(source: Path | None, folder: Path, repo_id: str) -> Files:
    if source is not None:
        (folder / MODEL).mkdir()
        _stage_model(source, folder / MODEL, repo_id)
    write_space(folder, repo_id.partition("/")[2])
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _stage_model(source: Path, folder: Path, repo_id: str) -> None:
    note, copied = "", []
    if is_export(source):
        processor = read_processor(source, read_config(source))
        copied = [CONFIG, *(graph + suffix for graph in GRAPHS for suffix in ("", ".data"))]
    else:
        base = stated_base(source) if (source / ADAPTER_CONFIG).exists() else None
        if base is None:
            read_config(source)  # refuses a text model
        with torch.random.fork_rng(devices=[]):  # a run that pushes must draw the same numbers as one that does not
            checkpoint = read_checkpoint(source)
            if base and is_hub_name(base) and base != repo_id:
                copied = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin"]
                checkpoint.config.save_pretrained(folder)
            else:
                model = checkpoint.whole()
                require_none_lacking(source, model.new_weights)
                model.save_pretrained(folder)
                note = "Its adapter is merged into the base." if base else ""
        processor = checkpoint.processor
    for name in copied:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)
    processor.save_pretrained(folder)
    if local := [value for value in (processor.extractor or {}).values() if os.path.isabs(str(value))]:
        logger.warning("The extractor uses %s, so others can give this model regions, but not photos.", local[0])
    derive_card(source, folder, repo_id, note)


def _stage_store(source: Path, folder: Path, repo_id: str) -> Files:
    """The store's files where they are, and its card: a README that the user put there, or ours in `folder`."""
    if not len(store := RegionStore(source)):
        raise UserError(f"{source} holds no photos yet. Run `uniter extract` again.")
    configs = [{"config_name": "default", "data_files": "regions-*.arrow"}]
    card = DatasetCard.from_template(
        DatasetCardData(license="unknown", tags=["uniter"], configs=configs),
        str(TEMPLATES / "store_card.md"),
        photos=len(store),
        regions=int(store.catalog["num_regions"].to_numpy().sum(dtype=int)),
        extractor=describe_extractor(store.extractor, store.feature_size),
        packages=requirements("modeling_uniter"),
        repo_id=repo_id,
    )
    Card.sealed(card.content).write(folder / CARD)
    own_card = {CARD: source / CARD} if (source / CARD).exists() else {CARD: folder / CARD}
    return own_card | {name: source / name for name in store_files(source)}
