"""An adapter, ours or one of PEFT's own `get_peft_model`, merged into its base."""

import copy
import os
import re
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path, PureWindowsPath

import torch

from ..model.configuration_uniter import UniterConfig
from ..model.uniter_model import WORD_TABLES
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import read_json
from ..runtime.options import typed
from ..tasks.registry import TASKS, get_task
from ..tasks.task import label_fields
from .checkpoint import ENCODER, Checkpoint, State
from .hub_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, has_config, is_hub_name

_DECODER = "cls.predictions.decoder."  # tied to the word table, and wrapped with it
_PEFT_PREFIX = "base_model.model."
_WORD_TABLE = r"uniter\.embeddings\.word_embeddings(\.token_adapter)?(\.base_layer)?\.weight"


def stated_base(adapter: Path) -> str:
    settings = typed(str(adapter / ADAPTER_CONFIG), read_json(adapter / ADAPTER_CONFIG), dict)
    return str(settings.get("base_model_name_or_path") or "")


def find_base(adapter: Path, recorded_digest: str | None, read: Callable[[str], Checkpoint]) -> Checkpoint:
    """Where the adapter says that it is or, if its weights are known, at the same place in a project that has moved."""
    stated = stated_base(adapter)
    problem = f"'{stated}', which cannot be found"
    for place in dict.fromkeys([stated, *(_places_near(adapter, stated) if recorded_digest else ())]):
        if not place or Path(place).resolve() == adapter.resolve():
            continue
        try:
            base = read(place)
        except MISTAKES as error:
            problem = f"'{stated}', which cannot be opened ({error})" if place == stated else problem
            continue
        if recorded_digest in (None, base.sampled_digest(), base.weights_digest):
            return base
        problem = f"other weights than those now in {place}"
    raise UserError(
        f"{adapter} is an adapter for {problem}. Restore that model or, if it has moved, correct "
        f"`base_model_name_or_path` in {ADAPTER_CONFIG}."
    )


def _places_near(adapter: Path, stated: str) -> Iterator[str]:
    """Each end of the stated path, under each folder above the adapter."""
    parts = PureWindowsPath(stated).parts  # it splits at both kinds of slash
    for folder in () if is_hub_name(stated) else Path(os.path.abspath(adapter)).parents:
        places = (folder.joinpath(*parts[start:]) for start in range(1, len(parts) + 1))
        yield from (str(place) for place in places if os.path.isfile(place) or has_config(place))


def merge_adapter(adapter: Path, base: Checkpoint, own_config: UniterConfig | None) -> tuple[UniterConfig, State]:
    """The weights leave out any that neither the base nor the adapter has."""
    from peft import PeftConfig, PeftModel, load_peft_weights

    if not any(adapter.glob("adapter_model.*")):  # PEFT would look for it on the Hub
        raise FileNotFoundError(f"{adapter} has no {ADAPTER_WEIGHTS}. Copy it again.")
    if (settings := PeftConfig.from_pretrained(str(adapter))).is_prompt_learning:
        raise UserError(
            f"{adapter} is an adapter for prompt learning ({settings.peft_type.value}), which has no weights to merge. "
            f"Open it with `PeftModel.from_pretrained(base, ...)`, or train LoRA."
        )
    saved = {name.removeprefix(_PEFT_PREFIX): value for name, value in load_peft_weights(str(adapter), "cpu").items()}
    start = copy.deepcopy(own_config or base.config)
    tables = [value for name, value in saved.items() if re.fullmatch(_WORD_TABLE, name)]
    start.vocab_size = len(tables[0]) if tables else start.vocab_size  # PEFT saves one that was resized
    config = _fitting_config(adapter, saved, start, is_own=own_config is not None)
    model = base.build(get_task(str(config.task)).model_class, copy.deepcopy(config))
    model.config.tie_word_embeddings = False  # merging unties the saved copies; the model built from them ties again
    PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()
    absent = set(model.new_weights) - saved.keys() - set(WORD_TABLES if tables else ())
    return config, {name: value for name, value in model.state_dict().items() if name not in absent}


def _fitting_config(adapter: Path, saved: State, start: UniterConfig, is_own: bool) -> UniterConfig:
    """PEFT saves no config, so the head's weights must tell its task and number of labels."""
    hinted = (read_json(adapter / ADAPTER_CONFIG).get("auto_mapping") or {}).get("base_model_class")
    tasks = sorted(TASKS.values(), key=lambda task: (task.model_class.__name__ != hinted, task.name != start.task))
    head = {name: value for name, value in saved.items() if not name.startswith((ENCODER, _DECODER))}
    counts = sorted({len(value) for name, value in head.items() if name.endswith("bias")})
    for task in tasks:
        for count in dict.fromkeys([start.num_labels, *counts]):
            config = copy.deepcopy(start)
            if count != start.num_labels or (task.name != start.task and not is_own):
                config.update(label_fields([f"LABEL_{index}" for index in range(count)]))
            config.task = task.name
            with torch.device("meta"):
                model = task.model_class(config)
            if all(_fits(name, value, model) for name, value in head.items()):
                return config
    raise UserError(f"{adapter} has a head that no task's model has. Save `model.config` beside the adapter.")


def _fits(name: str, value: torch.Tensor, model: torch.nn.Module) -> bool:
    module, is_lora, _ = name.partition(".lora_")
    try:
        if is_lora:
            return bool(model.get_submodule(module))
        return attrgetter(name.replace(".base_layer", ""))(model).shape == value.shape
    except AttributeError:
        return False
