"""BERT's post-norm layers, under BERT's parameter names, on packed tokens."""

from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer
from transformers.activations import ACT2FN
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .configuration_uniter import UniterConfig
from .packing import Packing

StatesAndWeights = tuple[torch.Tensor, torch.Tensor | None]


def eager_attention_forward(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    **kwargs: Any,
) -> StatesAndWeights:
    scores = query @ key.transpose(2, 3) * scaling
    weights = (scores if attention_mask is None else scores + attention_mask).softmax(-1)
    weights = nn.functional.dropout(weights, dropout)
    return (weights @ value).transpose(1, 2), weights


class UniterSelfAttention(nn.Module):
    is_causal = False  # SDPA would otherwise turn causal on batches without padding

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.config = config
        self.head_size = config.hidden_size // config.num_attention_heads
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(
        self, states: torch.Tensor, packing: Packing, bias: torch.Tensor | None, output_attentions: bool
    ) -> StatesAndWeights:
        query, key, value = (
            packing.to_rows(projection(states)).unflatten(2, (-1, self.head_size)).transpose(1, 2)  # B,heads,L,size
            for projection in (self.query, self.key, self.value)
        )
        implementation = "eager" if output_attentions else self.config._attn_implementation  # only eager has weights
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager_attention_forward)
        dropout = self.config.attention_probs_dropout_prob if self.training else 0.0
        mixed, weights = attend(self, query, key, value, bias, scaling=self.head_size**-0.5, dropout=dropout)
        return packing.from_rows(mixed.flatten(2)), weights


class UniterResidualOutput(nn.Module):
    def __init__(self, config: UniterConfig, input_size: int) -> None:
        super().__init__()
        self.dense = nn.Linear(input_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, update: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return self.LayerNorm(self.dropout(self.dense(update)) + residual)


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
        self, states: torch.Tensor, packing: Packing, bias: torch.Tensor | None, output_attentions: bool
    ) -> StatesAndWeights:
        mixed, weights = self.attention["self"](states, packing, bias, output_attentions)
        states = self.attention["output"](mixed, states)
        return self.output(self.activation(self.intermediate["dense"](states)), states), weights


class UniterEncoder(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.layer = nn.ModuleList(UniterLayer(config) for _ in range(config.num_hidden_layers))

    def forward(
        self, states: torch.Tensor, packing: Packing, output_hidden_states: bool, output_attentions: bool
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, ...] | None, tuple[torch.Tensor, ...] | None]:
        """The last states, packed; then every layer's states and attention weights, in slots, where asked for."""
        bias = packing.attention_bias(states.dtype)
        all_states = [packing.to_slots(states)] if output_hidden_states else []
        all_weights = []
        for layer in self.layer:
            states, weights = layer(states, packing, bias, output_attentions)
            if output_hidden_states:
                all_states.append(packing.to_slots(states))
            if output_attentions:
                all_weights.append(packing.attention_to_slots(weights))
        return states, tuple(all_states) or None, tuple(all_weights) or None
