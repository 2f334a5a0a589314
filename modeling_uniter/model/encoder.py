"""BERT's post-norm layers, under BERT's parameter names, on packed tokens."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer
from transformers.activations import ACT2FN

from .attention import StatesAndWeights, UniterSelfAttention
from .configuration_uniter import UniterConfig
from .dropout import Dropout
from .linear import project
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
        self.activation, self.is_gelu = ACT2FN[config.hidden_act], config.hidden_act == "gelu"
        self.output = UniterResidualOutput(config, config.intermediate_size)

    def forward(
        self, states: torch.Tensor, packing: Packing, wanted: Packing, output_attentions: bool
    ) -> StatesAndWeights:
        """The next states of the tokens in `wanted`, which is `packing` or a part of it."""
        asking = states if wanted is packing else wanted.pick(states)
        mixed, weights = self.attention["self"](asking, wanted, states, packing, output_attentions)
        merge: Any = self.attention["output"]
        asking = merge(project(merge.dense, mixed), asking)
        return self.output(self._feed_forward(asking), asking), weights

    def _feed_forward(self, states: torch.Tensor) -> torch.Tensor:
        # The activation is a layer's largest tensor, and both ways avoid holding it twice.
        if self.is_gelu and not torch.is_grad_enabled():
            return project(self.output.dense, project(self.intermediate["dense"], states, gelu=True))
        wide = self.intermediate["dense"](states)
        if (
            self.training
            and not torch.compiler.is_compiling()
            and wide.requires_grad
            and wide.numel() >= LARGE_ACTIVATION
        ):
            return checkpoint(self._narrow, wide, use_reentrant=False)  # the backward pass redoes it, up to the product
        return self._narrow(wide)

    def _narrow(self, wide: torch.Tensor) -> torch.Tensor:
        return self.output.dense(self.activation(wide))


class UniterEncoder(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.layer = nn.ModuleList(UniterLayer(config) for _ in range(config.num_hidden_layers))

    def compile(self, *args: Any, **options: Any) -> None:
        """The layers share their graphs, for any lengths. Packing depends on the masks' values, and stays outside."""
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
        all_states = [packing.to_slots(states)] if output_hidden_states else []
        all_weights = []
        for depth, layer in enumerate(self.layer, 1):
            states, weights = layer(states, packing, wanted if depth == len(self.layer) else packing, output_attentions)
            if output_hidden_states:
                all_states.append(packing.to_slots(states))
            if output_attentions:
                all_weights.append(packing.attention_to_slots(weights))
        return states, tuple(all_states) or None, tuple(all_weights) or None
