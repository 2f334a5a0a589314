"""Self-attention over packed tokens, and the choice of its kernel."""

from typing import cast

import torch
from torch import nn
from torch.nn.attention.varlen import varlen_attn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .configuration_uniter import UniterConfig
from .layers import dropout as drop
from .packing import Packing

StatesAndWeights = tuple[torch.Tensor, torch.Tensor | None]
PADDING_WORTH_A_CALL = 4096  # values in an example's row


def eager_attention_forward(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    real_queries: torch.Tensor | None = None,
    **kwargs: object,
) -> StatesAndWeights:
    scores = query @ key.contiguous().transpose(2, 3) * scaling  # a transposing copy is several times as slow
    weights = drop((scores if attention_mask is None else scores + attention_mask).softmax(-1), dropout)
    if real_queries is not None:
        weights = weights * real_queries[:, None, :, None]
    return (weights @ value).transpose(1, 2), weights


def has_variable_length_kernel(query: torch.Tensor) -> bool:
    """FlashAttention's conditions."""
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    if not (query.is_cuda and is_half and torch.version.cuda):
        return False
    fits = (
        query.shape[-1] % 8 == 0 and query.shape[-1] <= 128 and torch.cuda.get_device_capability(query.device)[0] >= 8
    )
    return fits and torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()


def attend_one_by_one(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Packing, keys: Packing
) -> torch.Tensor:
    """N,heads,size in and out, with no padding: a CPU has no variable-length kernel."""
    examples = zip(queries.split(query), keys.split(key), keys.split(value), strict=True)
    heads_first = ([part[None].transpose(1, 2) for part in one] for one in examples)
    mixed = (nn.functional.scaled_dot_product_attention(asks, labels, values) for asks, labels, values in heads_first)
    return torch.cat([rows[0].transpose(0, 1) for rows in mixed])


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
        self, asking: torch.Tensor, queries: Packing, states: torch.Tensor, keys: Packing, output_attentions: bool
    ) -> StatesAndWeights:
        """The tokens `asking`, packed as `queries`, attend to all `states`, packed as `keys`."""
        projected = (self.query(asking), self.key(states), self.value(states))
        query, key, value = (part.unflatten(-1, (-1, self.head_size)) for part in projected)
        rate = self.config.attention_probs_dropout_prob if self.training else 0.0
        kernel = "eager" if output_attentions else self.config._attn_implementation  # only eager has weights
        learns_in_half = query.requires_grad and query.dtype == torch.bfloat16
        if kernel == "sdpa" and query.device.type == "cpu" and (rate or learns_in_half):
            kernel = "eager"  # there the fused kernel has no dropout, and a slow backward pass in bfloat16
        if kernel == "sdpa" and not rate and keys.row_mask is not None and not torch.compiler.is_compiling():
            if has_variable_length_kernel(query):
                mixed = varlen_attn(query, key, value, queries.bounds, keys.bounds, queries.longest, keys.longest)
                return cast(torch.Tensor, mixed).flatten(1), None
            if query.device.type == "cpu" and keys.mean_padding * self.config.hidden_size >= PADDING_WORTH_A_CALL:
                return attend_one_by_one(query, key, value, queries, keys).flatten(1), None

        rows = (queries.to_rows(query), keys.to_rows(key), keys.to_rows(value))
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(kernel, eager_attention_forward)
        attended, weights = attend(
            self,
            *(part.transpose(1, 2) for part in rows),  # B,heads,L,size
            None if keys.bias is None else keys.bias.to(query.dtype),
            scaling=self.head_size**-0.5,
            dropout=rate,
            real_queries=queries.real if output_attentions else None,
        )
        return queries.from_rows(attended.flatten(2)), weights
