"""The starter: checkpoints that come with the package as differences from a public text model."""

import json
import os
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tqdm.auto import tqdm
from transformers import AutoConfig

from ..model.configuration_uniter import UniterConfig
from ..model.uniter_model import UniterPreTrainedModel
from ..processing.extractor_base import Settings, same_extractor
from ..processing.model_names import COMMITS
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.identity import digest, file_digest, weights_digest
from .cards import Origin, write_card
from .checkpoint import Checkpoint, State
from .hub_files import has_config, local_folder
from .quiet import reading
from .text_models import read_text_model

STARTER = "starter"
STARTER_TASKS = ("retrieval", "referring", "vqa")
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKED = Path(__file__).with_name("starters")
FOLDER_PREFIX = "uniter-starter-"
DESCRIPTION, STEP = "description", ":step"
# Rounding levels to a standard deviation: of a change to a weight, and of a weight that the text model lacks.
CHANGE_LEVELS, NEW_LEVELS = 3, 16


def starter(task: str = "retrieval") -> str:
    """The path of a ready checkpoint. It is assembled in the cache on first use, from a download of 90 MB.

    Args:
        task: `retrieval`, `referring` or `vqa`.
    """
    if task not in STARTER_TASKS:
        raise UserError(f"There is a starter for {', '.join(STARTER_TASKS)}, and none for {task}.")
    packed = PACKED / f"{task}.npz"
    version = digest(file_digest(packed), metadata.version("modeling_uniter"))[:12]
    folder = cached_assets_path("modeling_uniter", STARTER, version) / f"{FOLDER_PREFIX}{task}"
    if not folder.exists():
        with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if not folder.exists():
                _assemble(packed, Path(scratch, task), str(folder))
                Path(scratch, task).rename(folder)
    return str(folder)


def is_starter_name(model: PathLike) -> bool:
    """A user's own checkpoint of that name comes first."""
    return str(model) == STARTER and not (os.path.isdir(model) and has_config(model))


def located(model: PathLike, task: str | None = None) -> PathLike:
    """The folder that `starter` stands for with this task, or that of a starter in another cache. Else `model`."""
    if is_starter_name(model):
        return starter(task if task in STARTER_TASKS else STARTER_TASKS[0])
    named = str(model).rpartition(FOLDER_PREFIX)[2]
    return starter(named) if named in STARTER_TASKS and _is_lost(model) else model


def _is_lost(model: PathLike) -> bool:
    return "modeling_uniter" in str(model) and FOLDER_PREFIX in str(model) and not os.path.exists(model)


def shared_space(extractor: Settings | None) -> dict[str, object]:
    """Of an aligned extractor's settings, those that its features' meaning depends on."""
    return {name: value for name, value in (extractor or {}).items() if name in ("name", "backbone")}


def suits_starter(extractor: Settings | None) -> bool:
    with np.load(PACKED / f"{STARTER_TASKS[0]}.npz") as arrays:
        own = json.loads(arrays[DESCRIPTION].tobytes())["extractor"]
    return extractor is not None and same_extractor(shared_space(own), extractor)


def pack(model: UniterPreTrainedModel, processor: UniterProcessor, origin: Mapping[str, object], path: Path) -> None:
    """Write a model as its rounded differences from the text model. `origin` has the fields of its card's `Origin`."""
    base, arrays = _text_model().state, {}
    for name, weight in model.state_dict().items():
        change = weight.float() - base.get(name, 0)
        if change.ndim < 2:
            arrays[name] = change.numpy()
        elif name not in base or change.any():
            spread = change[change.any(1)].std(correction=0).nan_to_num() / (
                CHANGE_LEVELS if name in base else NEW_LEVELS
            )
            step = max(float(spread), float(change.abs().max()) / 127, 1e-12)
            arrays |= {name: (change / step).round().to(torch.int8).numpy(), name + STEP: np.float32(step)}
    stated = {"config": model.stored_config().to_dict(), "extractor": processor.extractor, "origin": origin}
    description = json.dumps(stated | {"text_model": _encoder_digest(base)}).encode()
    np.savez_compressed(path, allow_pickle=False, **arrays, **{DESCRIPTION: np.frombuffer(description, np.uint8)})


def _assemble(packed: Path, draft: Path, name: str) -> None:
    with np.load(packed) as arrays, tqdm(desc="Assembling the starter", total=len(arrays), leave=False) as progress:
        stated, base = json.loads(arrays[DESCRIPTION].tobytes()), _text_model()
        if _encoder_digest(base.state) != stated["text_model"]:
            raise UserError(f"{TEXT_MODEL} has other weights than the starter was made from. Upgrade modeling_uniter.")
        state = dict(base.state)
        for key in arrays:
            if key != DESCRIPTION and not key.endswith(STEP):
                step = float(arrays.get(key + STEP, 1))
                state[key] = state.get(key, 0) + step * torch.from_numpy(arrays[key]).float()
            progress.update()
    processor = UniterProcessor(base.processor.tokenizer, stated["extractor"], aligned=True)
    with reading(name), torch.random.fork_rng(devices=[]):
        Checkpoint(name, UniterConfig.from_dict(stated["config"]), state, processor).whole().save_pretrained(draft)
    processor.save_pretrained(draft)
    origin = Origin(**stated["origin"], base_model=TEXT_MODEL)
    used = [model for model in (*stated["extractor"].values(), TEXT_MODEL) if model in COMMITS]
    origin.facts["Made with"] = ", ".join(f"`{model}` at commit `{COMMITS[model]}`" for model in used)
    write_card(draft, origin, name)


def _text_model() -> Checkpoint:
    folder = local_folder(TEXT_MODEL)
    with reading(TEXT_MODEL), torch.random.fork_rng(devices=[]):
        return read_text_model(TEXT_MODEL, folder, AutoConfig.from_pretrained(folder, trust_remote_code=False))


def _encoder_digest(state: State) -> str:
    return weights_digest({name: weight for name, weight in state.items() if name.startswith("uniter.")})
