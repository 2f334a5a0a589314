"""Linear layers through oneDNN, where that beats PyTorch's default."""

from functools import cache

import torch
from torch import nn

FEWEST_VALUES = 1 << 16  # of the input; for less, choosing a kernel costs more than it saves


@cache
def prefers_onednn() -> bool:
    """MKL's kernels are tuned for Intel. This goes by the processor's name, not by timing, so that results repeat."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return "AMD" in name and torch.backends.mkldnn.is_available()


def project(layer: nn.Module, states: torch.Tensor, gelu: bool = False) -> torch.Tensor:
    """`layer(states)`, and GELU if asked. A layer that anything wraps or watches, as LoRA does, is really called."""
    infers = not torch.compiler.is_compiling() and not torch.is_grad_enabled() and not torch.jit.is_tracing()
    is_bare = infers and type(layer) is nn.Linear and "forward" not in vars(layer)
    hooks = nn.modules.module
    if not is_bare or layer._forward_hooks or layer._forward_pre_hooks or hooks._global_forward_hooks:
        return nn.functional.gelu(layer(states)) if gelu else layer(states)
    is_plain = states.is_cpu and states.dtype == torch.float32 and type(layer.weight) is nn.Parameter
    if is_plain and states.numel() >= FEWEST_VALUES and not torch.is_autocast_enabled("cpu") and prefers_onednn():
        return torch.ops.mkldnn._linear_pointwise(
            states, layer.weight, layer.bias, "gelu" if gelu else "none", [], "none"
        )
    return torch.ops.aten.gelu_(layer(states)) if gelu else layer(states)
