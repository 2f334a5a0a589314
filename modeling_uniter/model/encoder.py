"""BERT's post-norm layers, under BERT's parameter names, on packed tokens."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, cast

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer
from transformers.activations import ACT2FN

from .attention import StatesAndWeights, UniterSelfAttention
from .configuration_uniter import UniterConfig
from .layers import Dropout, without_autocast
from .packing import Packing

LARGE_ACTIVATION = 1 << 20  # values; below, the bookkeeping costs more than the memory is worth


class UniterResidualOutput(nn.Module):
    def __init__(self, config: UniterConfig, input_size: int) -> None:
        super().__init__()
        self.dense = nn.Linear(input_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, projected: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        """`projected` is a result of `dense`."""
        return self.LayerNorm(self.dropout(projected, residual))


class UniterLayer(GradientCheckpointingLayer):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.attention = nn.ModuleDict(
            {"self": UniterSelfAttention(config), "output": UniterResidualOutput(config, config.hidden_size)}
        )
        self.intermediate = nn.ModuleDict({"dense": nn.Linear(config.hidden_size, config.intermediate_size)})
        self.activation = ACT2FN[config.hidden_act]
        self.output = UniterResidualOutput(config, config.intermediate_size)

    def forward(
        self, states: torch.Tensor, packing: Packing, wanted: Packing, output_attentions: bool
    ) -> StatesAndWeights:
        """The next states of the tokens in `wanted`, which is `packing` or a part of it."""
        asking = states if wanted is packing else wanted.pick(states)
        mixed, weights = self.attention["self"](asking, wanted, states, packing, output_attentions)
        merge = cast(UniterResidualOutput, self.attention["output"])
        asking = merge(merge.dense(mixed), asking)
        return self.output(self._feed_forward(asking), asking), weights

    def _feed_forward(self, states: torch.Tensor) -> torch.Tensor:
        wide = self.intermediate["dense"](states)
        learns = self.training and wide.requires_grad and not torch.compiler.is_compiling()
        if learns and wide.numel() >= LARGE_ACTIVATION:  # the backward pass redoes the activation instead of holding it
            return checkpoint(self._narrow, wide, use_reentrant=False)
        return self._narrow(wide)

    def _narrow(self, wide: torch.Tensor) -> torch.Tensor:
        return self.output.dense(self.activation(wide))


class UniterEncoder(nn.Module):
    # A context for the layers' pass over some states, in which the package chooses faster kernels.
    kernels: ClassVar[Callable[[torch.Tensor], AbstractContextManager[object]]] = nullcontext
    is_compiled = False

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.layer = nn.ModuleList(UniterLayer(config) for _ in range(config.num_hidden_layers))

    def compile(self, *args: Any, **options: Any) -> None:
        """The layers share their graphs, for any lengths. Packing depends on the masks' values, and stays outside."""
        self.is_compiled = True
        for layer in self.layer:
            layer.compile(*args, **({"dynamic": True} | options))

    def forward(
        self,
        states: torch.Tensor,
        packing: Packing,
        wanted: Packing,
        output_hidden_states: bool,
        output_attentions: bool,
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, ...] | None, tuple[torch.Tensor, ...] | None]:
        """The last states of `wanted`, packed; then every layer's states and weights, in slots, where asked for."""
        all_states, all_weights = [], []

        def recorded(states: torch.Tensor) -> torch.Tensor:
            if not output_hidden_states:
                return states
            all_states.append(packing.to_slots(states))
            return packing.from_slots(all_states[-1])  # going on from what is returned gives that a gradient

        with nullcontext() if self.is_compiled else UniterEncoder.kernels(states):
            for depth, layer in enumerate(self.layer, 1):
                asking = wanted if depth == len(self.layer) else packing
                states, weights = layer(recorded(states), packing, asking, output_attentions)
                if output_attentions:
                    all_weights.append(weights)
        return recorded(states), tuple(all_states) or None, tuple(all_weights) or None


class UniterPooler(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, first_tokens: torch.Tensor) -> torch.Tensor:
        with without_autocast(first_tokens):
            return self.dense(first_tokens).tanh()
