"""Opening checkpoints: UNITER's own, LoRA adapters, the original's files and text models."""

import copy
import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import logging as transformers_logging

from ..model.configuration_uniter import UniterConfig
from ..model.transfer import REGION_PROJECTION, SENTENCES, summarise_weights, transfer_weights
from ..model.uniter_model import UniterModel
from ..original.conversion import open_original
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike, read_json
from ..tasks.registry import TASKS, get_task
from ..tasks.task import Task
from ..training.output_folder import RUN
from .hub_files import ADAPTER_CONFIG, has_file, is_export, is_hub_name
from .text_models import read_text_model

logger = logging.getLogger(__name__)

LABEL_FREE = ("uniter.", SENTENCES, "linear_path.")


@dataclass
class Checkpoint:
    """Weights under UNITER's names, before any head is chosen."""

    name: str
    config: UniterConfig
    state: dict[str, torch.Tensor]
    processor: UniterProcessor

    def build(self, model_class: Any, config: UniterConfig) -> Any:
        """A model that holds what fits. `new_weights` names the rest, and `start_digest` identifies this checkpoint."""
        model = model_class(config)
        same_labels = model.config.id2label == self.config.id2label
        state = {name: value for name, value in self.state.items() if same_labels or name.startswith(LABEL_FREE)}
        model.new_weights = transfer_weights(state, model)
        model.name_or_path = self.name
        model.start_digest = self.digest()
        return model

    def whole(self) -> Any:
        """The model that the weights were saved from."""
        if self.config.task is not None:
            return self.build(get_task(self.config.task).model_class, self.config)
        model = UniterModel(self.config)
        model.load_state_dict({name.removeprefix("uniter."): value for name, value in self.state.items()}, strict=False)
        return model

    def digest(self) -> str:
        """Any training changes the encoder's LayerNorms or queries, and they are quick to hash."""
        content = hashlib.sha256()
        for name in sorted(self.state):
            if name.startswith("uniter.encoder.") and name.endswith(("LayerNorm.weight", "query.weight")):
                content.update(self.state[name].flatten()[:4096].float().numpy().tobytes())
        return content.hexdigest()[:16]


@contextmanager
def quiet_loading(name: str) -> Iterator[None]:
    """Transformers would report on the intermediate models; we report on the one that results."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    except SafetensorError as error:
        raise UserError(f"The weights of {name} are truncated or damaged ({error}). Copy them again.") from error
    except Exception:  # a cut JSON file raises errors of several kinds, and few of them name it
        for file in Path(name).glob("*.json"):
            read_json(file)
        raise
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


def is_original(source: PathLike) -> bool:
    return os.path.isfile(source) or (os.path.isdir(source) and not Path(source, "config.json").exists())


def read_checkpoint(source: PathLike, original_config: PathLike | None = None) -> Checkpoint:
    name = os.path.abspath(source) if os.path.exists(source) else str(source)
    if not os.path.exists(name) and not is_hub_name(name):
        raise FileNotFoundError(f"The model {name} does not exist.")
    if Path(name, RUN).exists() and not Path(name, "config.json").exists():
        raise UserError(f"The run in {name} is unfinished. Run its command again, or name one of its checkpoints.")
    if is_original(name):
        return _read_original(name, original_config)
    with quiet_loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not isinstance(config, UniterConfig):
            config, state = read_text_model(name, config)
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            config.mask_token_id, tokenizer.model_max_length = tokenizer.mask_token_id, config.max_position_embeddings
            return Checkpoint(name, config, state, UniterProcessor(tokenizer))
        if is_export(name):
            raise UserError(f"{name} is an ONNX export, which only predicts. Give the checkpoint that it came from.")
        if not has_file(name, "processor_config.json"):
            raise UserError(f"{name} has no processor. Save one beside the weights: `processor.save_pretrained(...)`.")
        processor = UniterProcessor.from_pretrained(name, trust_remote_code=False)
        if has_file(name, ADAPTER_CONFIG):
            return Checkpoint(name, config, merged_weights(name, config), processor)
        classes = {task.model_class.__name__: task.model_class for task in TASKS.values()}
        model_class = classes.get(next(iter(config.architectures or []), ""), UniterModel)
        model, info = model_class.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    model.config.task = model.task
    prefix = "uniter." if model_class is UniterModel else ""
    state = {prefix + key: value for key, value in model.state_dict().items() if key not in info["missing_keys"]}
    return Checkpoint(name, model.config, state, processor)


def _read_original(name: str, config: PathLike | None) -> Checkpoint:
    model, processor, report = open_original(name, config)
    prefix = "" if model.task else "uniter."
    state = {prefix + key: value.detach() for key, value in model.named_parameters() if key not in report.new}
    if REGION_PROJECTION not in state:  # an `-init` file has seen no features, so it takes any
        processor.extractor = None
    return Checkpoint(name, model.config, state, processor)


def merged_weights(name: str, config: UniterConfig) -> dict[str, torch.Tensor]:
    from peft import PeftConfig, PeftModel

    base_name = PeftConfig.from_pretrained(name).base_model_name_or_path
    try:
        base = read_checkpoint(base_name or "")
    except OSError as error:
        raise UserError(
            f"{name} is an adapter for '{base_name}', which cannot be opened. If that model has moved, correct "
            f"`base_model_name_or_path` in {ADAPTER_CONFIG}."
        ) from error
    if getattr(config, "base_digest", base.digest()) != base.digest():
        raise UserError(f"{name} is an adapter for other weights than those now in {base_name}. Restore that model.")
    model = base.build(get_task(str(config.task)).model_class, copy.deepcopy(config))
    model.config.tie_word_embeddings = False  # merging unties the saved copies; the model built from them ties again
    return PeftModel.from_pretrained(model, name).merge_and_unload().state_dict()


def task_to_run(model: PathLike, trained_for: str | None, wanted: str | None) -> Task:
    entry = get_task(wanted or trained_for or "pretrain")
    if trained_for not in (entry.name, *entry.also_runs):
        state = "has no task head" if trained_for is None else f"was trained for {trained_for}, not {entry.name}"
        raise UserError(f"{model} {state}. Fine-tune it first: uniter train {wanted or 'TASK'} --model {model} …")
    return entry


def load_model(model: PathLike, task: str | None = None) -> tuple[Any, UniterProcessor]:
    """A trained checkpoint's model, in evaluation mode, and its processor. A LoRA adapter comes merged into its base.

    `task` may name another task that the checkpoint does without training: `retrieval` for a pre-trained one.
    """
    checkpoint = read_checkpoint(model)
    trained_for = checkpoint.config.task
    entry = task_to_run(model, trained_for, task)
    checkpoint.config.task = entry.name
    loaded = checkpoint.build(entry.model_class, checkpoint.config)
    if loaded.new_weights and entry.name == trained_for:
        logger.warning("%s lacks these weights, which are random: %s.", model, summarise_weights(loaded.new_weights))
    elif loaded.new_weights:
        logger.info("Zero-shot: %s is derived from the pre-training heads.", summarise_weights(loaded.new_weights))
    return loaded.eval(), checkpoint.processor
