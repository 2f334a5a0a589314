"""LoRA, with everything that has no pre-trained value trained and saved beside it."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub import CommitInfo
from peft import LoraConfig, PeftModel
from torch import nn

from ..model.modeling_uniter import UniterPreTrainedModel
from ..model.transfer import SENTENCES
from ..runtime.errors import MISTAKES, UserError
from .checkpoint import ENCODER
from .hub_files import is_hub_name
from .loading import read_checkpoint

# "all-linear" would adapt the region projection too, and merging would then change the head that is tied to it.
DEFAULT_TARGETS = ["query", "value"]


class UniterAdapter(PeftModel):
    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """Also saves the config: the task, label names and table sizes are not those of the base."""
        super().save_pretrained(str(save_directory), *args, **({"save_embedding_layers": False} | kwargs))
        if kwargs.get("is_main_process", True):
            self.get_base_model().stored_config().save_pretrained(save_directory)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UserError("Call `resize_token_embeddings` before `add_lora`, so that the new tokens train and are saved.")

    def create_or_update_model_card(self, output_dir: str) -> None:
        """PEFT's blank template would take the place of the card that the trainer writes."""

    def push_to_hub(self, repo_id: str, **options: Any) -> CommitInfo:
        """Merged into its base where that is only local, since nobody else could load the adapter."""
        if is_hub_name(self.active_peft_config.base_model_name_or_path or ""):
            return super().push_to_hub(repo_id, **options)
        with tempfile.TemporaryDirectory() as scratch:
            self.save_pretrained(scratch)
            merged = read_checkpoint(scratch).whole()
        return merged.push_to_hub(repo_id, **options)


def add_lora(model: UniterPreTrainedModel, rank: int = 16, **options: Any) -> PeftModel:
    """Freeze the pre-trained weights and add LoRA to attention's queries and values.

    The head trains in full, as do the weights that `start_model` initialised: region embeddings and grown tables.

    Args:
        model: Any UNITER model with a head.
        rank: Of the low-rank updates.
        options: Other fields of `LoraConfig`.
    """
    if rank < 1:
        raise UserError(f"The LoRA rank must be at least 1, not {rank}.")
    base, model.config.base_digest = _base_of(model)
    heads = [name for name, _ in model.named_parameters() if not name.startswith((ENCODER, SENTENCES))]
    owners = {name.rpartition(".")[0] for name in [*heads, *model.new_weights] if not name.startswith(SENTENCES)}
    outermost = [name for name in owners if not any(name.startswith(f"{other}.") for other in owners)]
    saved = sorted({*outermost, *(options.pop("modules_to_save", None) or [])})
    defaults = {"r": rank, "lora_alpha": 2 * rank, "target_modules": DEFAULT_TARGETS, "modules_to_save": saved}
    if hasattr(model, "sentences"):  # it stays frozen, and is rebuilt from the base
        defaults["exclude_modules"] = r"sentences\..*"
    ties = dict(model._tied_weights_keys or {}) if model.config.tie_word_embeddings else {}
    config = LoraConfig(**(defaults | options), base_model_name_or_path=base)
    adapted = UniterAdapter(model, config)
    for target, source in ties.items():  # saved modules are copies, which are no longer tied
        _active_owner(model, target).weight = _active_owner(model, source).weight
    return adapted


def _base_of(model: UniterPreTrainedModel) -> tuple[str | None, str | None]:
    """Its name and the digest of its weights, which `from_pretrained` does not note."""
    if model.start_weights_digest is None and os.path.isdir(model.name_or_path):
        with suppress(*MISTAKES):
            base = read_checkpoint(model.name_or_path)
            return base.name, base.weights_digest
    return model.name_or_path or None, model.start_weights_digest


def _active_owner(module: nn.Module, weight_name: str) -> nn.Module:
    for part in weight_name.split(".")[:-1]:
        module = module.get_submodule(part)
        if "modules_to_save" in module._modules:
            module = module.get_submodule("modules_to_save.default")
    return module
