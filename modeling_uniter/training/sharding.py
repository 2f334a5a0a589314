"""What FSDP needs of a trainer, and reading weights whether or not they are sharded."""

import copy

import torch
from accelerate import FullyShardedDataParallelPlugin
from transformers import PreTrainedModel

from ..runtime.errors import UserError
from ..runtime.processes import gather


def skeleton_of(model: PreTrainedModel, plugin: FullyShardedDataParallelPlugin) -> PreTrainedModel:
    """The model without its values, taken before it is sharded."""
    if plugin.fsdp_version != 2 or plugin.cpu_ram_efficient_loading:
        raise UserError("Set `fsdp_version: 2` and `fsdp_cpu_ram_efficient_loading: false`, as in examples/fsdp.yaml.")
    return copy.deepcopy(model).to("meta")


def whole_tensor(weight: torch.Tensor) -> torch.Tensor:
    """Every process must call it for a sharded weight."""
    return getattr(weight, "full_tensor", weight.detach)().detach()


def require_finite(model: PreTrainedModel, is_sharded: bool, step: int) -> None:
    weights = (getattr(weight, "to_local", weight.detach)() for weight in model.parameters())
    is_finite = all(bool(weight.isfinite().all()) for weight in weights)
    if not all(gather(is_finite) if is_sharded else [is_finite]):
        raise UserError(
            f"The weights are no longer finite after update {step}, so they are not saved. "
            f"Lower the learning rate, or train without fp16."
        )


def unsharded(model: PreTrainedModel, skeleton: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Scoring calls the model's parts, and processes take unequal numbers of batches. FSDP allows neither."""
    whole = copy.deepcopy(skeleton, {id(skeleton.config): model.config}).to_empty(device=device)
    whole.tie_weights()
    whole.load_state_dict({name: whole_tensor(value) for name, value in model.state_dict().items()})
    return whole


def fill_unused_moments(optimizer: torch.optim.Optimizer) -> None:
    """FSDP refuses to load a state that lacks a weight, and unused heads have had no gradient yet."""
    template: dict[str, torch.Tensor] = next(iter(optimizer.state.values()), {})
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        if template and not optimizer.state[weight]:
            zeros = {name: torch.zeros_like(weight if value.ndim else value) for name, value in template.items()}
            optimizer.state[weight] = zeros
