"""The part of `UniterTrainer` that FSDP needs."""

import copy
from typing import Any

import torch

from ..runtime.errors import UserError
from .resuming import ResumingTrainer


class ShardingTrainer(ResumingTrainer):
    model: Any
    is_fsdp_enabled: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_fsdp_enabled:
            plugin = self.accelerator.state.fsdp_plugin
            if plugin.fsdp_version != 2 or plugin.cpu_ram_efficient_loading:
                raise UserError(
                    "Set `fsdp_version: 2` and `fsdp_cpu_ram_efficient_loading: false`, as in examples/fsdp.yaml."
                )
            self._skeleton = copy.deepcopy(self.model).to("meta")

    def _whole_model(self) -> Any:
        """Scoring calls the model's parts, and processes take unequal numbers of batches. FSDP allows neither."""
        if not self.is_fsdp_enabled:
            return self.model
        whole = copy.deepcopy(self._skeleton).to_empty(device=self.args.device)
        whole.tie_weights()
        shards = self.model.state_dict()
        whole.load_state_dict({name: getattr(value, "full_tensor", value.detach)() for name, value in shards.items()})
        return whole

    def stop_sharding(self) -> None:
        """After training: from here on, every process holds the whole model."""
        if self.is_fsdp_enabled:
            self.model = self.model_wrapped = self._whole_model()
            self.is_fsdp_enabled = False

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """FSDP refuses to load a state that lacks a weight, and unused heads have had no gradient yet."""
        states = self.optimizer.state
        if self.is_fsdp_enabled and states:
            template = next(iter(states.values()))
            for weight in (weight for group in self.optimizer.param_groups for weight in group["params"]):
                if not states[weight]:
                    states[weight] = {
                        name: torch.zeros_like(weight if value.ndim else value) for name, value in template.items()
                    }
        super()._save_optimizer_and_scheduler(output_dir)
