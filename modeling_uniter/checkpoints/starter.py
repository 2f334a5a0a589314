"""The starter: checkpoints that come with the package as differences from a public text model."""

import json
import logging
import os
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from transformers import AutoConfig

from ..model.configuration_uniter import UniterConfig
from ..processing.extractor_base import Settings, same_extractor
from ..processing.model_names import COMMITS
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike, digest, file_digest, read_json, weights_digest
from .cards import Origin, write_card
from .checkpoint import ENCODER, Checkpoint, State, read_text_model
from .hub_files import has_config, local_folder, reading

logger = logging.getLogger(__name__)

STARTER, VERSION = "starter", 2
# Each version's tasks, and the file that each is made from. Adapters and indexes need the version that they began with.
FILES = {
    1: {"retrieval": "retrieval", "referring": "referring", "vqa": "vqa"},
    2: {"retrieval": "pretrain-2", "referring": "referring-2", "vqa": "vqa-2", "pretrain": "pretrain-2"},
}
STARTER_TASKS = tuple(FILES[VERSION])
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGE, PACKED = Path(__file__).parents[1], Path(__file__).with_name("starters")
RESULTS = PACKED / "results.json"  # for the cards, as `benchmarks.starter` measured them
DESCRIPTION, STEP, CENTRE = "description", ":step", ":centre"
READER = "uniter.grounding.reader."
SHARED_SPACE = {"name": "aligned", "backbone": "google/siglip2-base-patch16-224"}
_NAME, _FOLDER = re.compile(rf"{STARTER}(?:-(\d+))?"), re.compile(r".*modeling_uniter.*uniter-starter-(?:(\d+)-)?(\w+)")


def starter(task: str = "retrieval", version: int = VERSION) -> str:
    """The path of a ready checkpoint. It is assembled in the cache on first use, from a download of 90 MB.

    Args:
        task: `pretrain` for the pre-trained encoder with all its heads, `retrieval`, `referring` or `vqa`.
        version: 1 is that of release 0.2.0, which has no `pretrain`.
    """
    if version not in FILES:
        raise UserError(f"There is no starter of version {version}. Upgrade modeling_uniter.")
    if task not in FILES[version]:
        raise UserError(f"There is a starter for {', '.join(FILES[version])}, and none for {task}.")
    packed, parent = (PACKED / f"{FILES[version][one]}.npz" for one in (task, "retrieval"))
    made_from = digest(sorted(map(file_digest, {packed, parent})), _code_digest())[:12]
    name = f"uniter-starter-{task}" if version == 1 else f"uniter-starter-{version}-{task}"
    folder = cached_assets_path("modeling_uniter", STARTER, made_from) / name
    if not folder.exists():
        with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if not folder.exists():
                logger.info("Assembling the starter for %s.", task)
                _assemble(packed, task, Path(scratch, task), str(folder))
                Path(scratch, task).rename(folder)
    return str(folder)


@cache
def _code_digest() -> str:
    """An assembled checkpoint holds copies of the model's code, and a card."""
    files = [*PACKAGE.glob("model/*.py"), *PACKAGE.glob("processing/*.py"), *PACKED.glob("*.json")]
    return digest([file_digest(file) for file in sorted(files)])


def is_starter_name(model: PathLike) -> bool:
    """`starter`, or with a version `starter-1`. A user's own checkpoint of that name comes first."""
    return bool(_NAME.fullmatch(str(model))) and not (os.path.isdir(model) and has_config(model))


def versioned(name: PathLike, default: int = VERSION) -> str:
    """A starter's name that means the same weights in every later release."""
    return f"{STARTER}-{default}" if name == STARTER else str(name)


def located(model: PathLike, task: str | None = None) -> PathLike:
    """The folder of a starter that is named, or that lay in another cache. Any other model is given back."""
    if is_starter_name(model):
        tasks = FILES.get(version := int(versioned(model).rpartition("-")[2]), {})
        general = "pretrain" if task not in (None, "foils") and "pretrain" in tasks else "retrieval"
        return starter(task if task in tasks else general, version)
    lost = _FOLDER.fullmatch(str(model))
    return starter(lost[2], int(lost[1] or 1)) if lost and not os.path.exists(model) else model


def shared_space(extractor: Settings | None) -> dict[str, object]:
    """Of an aligned extractor's settings, those that its features' meaning depends on."""
    return {name: value for name, value in (extractor or {}).items() if name in SHARED_SPACE}


def suits_starter(extractor: Settings | None) -> bool:
    return extractor is not None and same_extractor(SHARED_SPACE, extractor)


def unpack(packed: Path | None) -> tuple[State, dict[str, Any]]:
    """A file's weights and description. It holds rounded differences from its `parent`, or else from the text model."""
    if packed is None:
        state = _text_model().state
        copied = {READER + name.removeprefix(ENCODER): one for name, one in state.items() if ".encoder." in name}
        return state | copied, {"text_model": _encoder_digest(state)}
    with np.load(packed) as arrays:
        stated = json.loads(arrays[DESCRIPTION].tobytes())
        state, base = unpack(packed.with_name(stated["parent"]) if "parent" in stated else None)
        if base["text_model"] != stated["text_model"]:
            raise UserError(f"{TEXT_MODEL} has other weights than the starter was made from. Upgrade modeling_uniter.")
        for key in arrays:
            if key != DESCRIPTION and not key.endswith((STEP, CENTRE)):
                step, centre = (
                    torch.as_tensor(arrays.get(key + part, unset)) for part, unset in ((STEP, 1), (CENTRE, 0))
                )
                state[key] = state.get(key, 0) + step * torch.from_numpy(arrays[key]).float() + centre
    return state, stated


def _assemble(packed: Path, task: str, draft: Path, name: str) -> None:
    state, stated = unpack(packed)
    config = UniterConfig.from_dict(stated["config"] | {"task": task})
    tokenizer = _text_model().processor.tokenizer
    processor = UniterProcessor(tokenizer, stated["extractor"], aligned=True, preferred=stated.get("preferred"))
    with reading(name), torch.random.fork_rng(devices=[]):
        Checkpoint(name, config, state, processor).whole().save_pretrained(draft)
    processor.save_pretrained(draft)
    origin = Origin(**stated["origin"], base_model=TEXT_MODEL)
    if config.is_grounded and RESULTS.exists() and task in (results := read_json(RESULTS)):
        origin.results = {"Photos that it has not seen": results[task]}
    used = [model for model in (*stated["extractor"].values(), TEXT_MODEL) if model in COMMITS]
    origin.facts["Made with"] = ", ".join(f"`{model}` at commit `{COMMITS[model]}`" for model in used)
    write_card(draft, origin, name)


def _text_model() -> Checkpoint:
    folder = local_folder(TEXT_MODEL)
    with reading(TEXT_MODEL), torch.random.fork_rng(devices=[]):
        return read_text_model(TEXT_MODEL, folder, AutoConfig.from_pretrained(folder, trust_remote_code=False))


def _encoder_digest(state: State) -> str:
    return weights_digest({name: weight for name, weight in state.items() if name.startswith("uniter.")})
