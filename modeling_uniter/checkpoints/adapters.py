"""LoRA, with everything that has no pre-trained value trained and saved beside it."""

import tempfile
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel
from torch import nn

from ..model.transfer import SENTENCES
from ..runtime.errors import UserError
from .hub_files import is_hub_name
from .loading import read_checkpoint
from .merging import find_base, merge_adapter

# "all-linear" would adapt the region projection too, and merging would then change the head that is tied to it.
DEFAULT_TARGETS = ["query", "value"]


class UniterAdapter(PeftModel):
    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """Also saves the config: the task, label names and table sizes are not those of the base."""
        super().save_pretrained(save_directory, *args, **({"save_embedding_layers": False} | kwargs))
        if kwargs.get("is_main_process", True):
            model = self.get_base_model()
            model.config.update({"task": model.task, "architectures": [type(model).__name__], "auto_map": {}})
            model.config.save_pretrained(save_directory)

    def create_or_update_model_card(self, output_dir: str) -> None:
        """PEFT's blank template would take the place of the card that the trainer writes."""

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Merged into its base where that is only local, since nobody else could load the adapter."""
        model, base = self.get_base_model(), self.active_peft_config.base_model_name_or_path
        if base and is_hub_name(base):
            return super().push_to_hub(repo_id, **options)
        with tempfile.TemporaryDirectory() as scratch:
            self.save_pretrained(scratch)
            start = find_base(Path(scratch), getattr(model.config, "base_digest", None), read_checkpoint)
            config, state = merge_adapter(Path(scratch), start, model.config)
        merged = type(model)(config)
        merged.load_state_dict(state, strict=False)
        return merged.push_to_hub(repo_id, **options)


def add_lora(model: Any, rank: int = 16, **options: Any) -> PeftModel:
    """Freeze the pre-trained weights and add LoRA to attention's queries and values. `options` go to `LoraConfig`.

    The head trains in full, as do the weights that `start_model` initialised: region embeddings and grown tables.
    """
    if rank < 1:
        raise UserError(f"The LoRA rank must be at least 1, not {rank}.")
    heads = [name for name, _ in model.named_parameters() if not name.startswith(("uniter.", SENTENCES))]
    owners = {name.rpartition(".")[0] for name in [*heads, *getattr(model, "new_weights", [])]}
    outermost = [name for name in owners if not any(name.startswith(f"{other}.") for other in owners)]
    saved = sorted({*outermost, *(options.pop("modules_to_save", None) or [])})
    defaults = {"r": rank, "lora_alpha": 2 * rank, "target_modules": DEFAULT_TARGETS, "modules_to_save": saved}
    if hasattr(model, "sentences"):  # it stays frozen, and is rebuilt from the base
        defaults["exclude_modules"] = r"sentences\..*"
    if digest := getattr(model, "start_weights_digest", None):
        model.config.base_digest = digest
    ties = dict(model._tied_weights_keys or {}) if model.config.tie_word_embeddings else {}
    config = LoraConfig(**(defaults | options), base_model_name_or_path=model.name_or_path or None)
    adapted = UniterAdapter(model, config)
    for target, source in ties.items():  # saved modules are copies, which are no longer tied
        setattr(_active_owner(model, target), "weight", _active_owner(model, source).weight)  # noqa: B010
    return adapted


def _active_owner(model: nn.Module, weight_name: str) -> Any:
    module: Any = model
    for part in weight_name.split(".")[:-1]:
        module = getattr(module, part)
        if "modules_to_save" in module._modules:
            module = module.modules_to_save["default"]
    return module
