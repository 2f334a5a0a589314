"""What FSDP needs of a trainer, and reading weights whether or not they are sharded."""

import copy

import torch
from accelerate import FullyShardedDataParallelPlugin
from transformers import PreTrainedModel

from ..runtime.errors import UserError


def skeleton_of(model: PreTrainedModel, plugin: FullyShardedDataParallelPlugin) -> PreTrainedModel:
    """The model without its values, taken before it is sharded."""
    if plugin.fsdp_version != 2 or plugin.cpu_ram_efficient_loading:
        raise UserError("Set `fsdp_version: 2` and `fsdp_cpu_ram_efficient_loading: false`, as in examples/fsdp.yaml.")
    return copy.deepcopy(model).to("meta")


def whole_tensor(weight: torch.Tensor) -> torch.Tensor:
    """Every process must call it for a sharded weight."""
    return getattr(weight, "full_tensor", weight.detach)().detach()


def unsharded(model: PreTrainedModel, skeleton: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Scoring calls the model's parts, and processes take unequal numbers of batches. FSDP allows neither."""
    whole = copy.deepcopy(skeleton, {id(skeleton.config): model.config}).to_empty(device=device)
    whole.tie_weights()
    whole.load_state_dict({name: whole_tensor(value) for name, value in model.state_dict().items()})
    return whole


def fill_unused_moments(optimizer: torch.optim.Optimizer) -> None:
    """FSDP refuses to load a state that lacks a weight, and unused heads have had no gradient yet."""
    template = next(iter(optimizer.state.values()), {})
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        if template and not optimizer.state[weight]:
            zeros = {name: torch.zeros_like(weight if value.ndim else value) for name, value in template.items()}
            optimizer.state[weight] = zeros
