"""Word-region alignment: optimal transport between a sentence's states and a photo's."""

from typing import NamedTuple

import torch
from torch.nn.functional import normalize

SMALLEST_NORM = 1e-5


class Alignment(NamedTuple):
    distance: torch.Tensor  # B; its gradient flows through the cost alone
    plan: torch.Tensor  # B,T,K; sums to 1 for each example, zero at padding
    cost: torch.Tensor  # B,T,K; cosine distance, zero at padding


def word_region_alignment(
    text_states: torch.Tensor,
    region_states: torch.Tensor,
    text_mask: torch.Tensor | None = None,
    region_mask: torch.Tensor | None = None,
    *,
    beta: float = 0.5,
    iterations: int = 50,
) -> Alignment:
    """Transport B,T,H word states onto B,K,H region states, each with uniform mass, by IPOT in float32.

    The plan is close to Sinkhorn's at regularisation `beta / iterations`, and tends to the exact optimum.

    Args:
        text_states, region_states: The encoder's last states of each modality.
        text_mask, region_mask: B,T and B,K, with 1 at real tokens; by default all are.
        beta, iterations: IPOT's step size and number of steps.
    """
    words, regions = (
        states.new_ones(states.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
        for states, mask in ((text_states, text_mask), (region_states, region_mask))
    )
    with torch.autocast(text_states.device.type, enabled=False):
        word_directions = normalize(text_states.float().masked_fill(~words[..., None], 0), dim=2, eps=SMALLEST_NORM)
        region_directions = normalize(
            region_states.float().masked_fill(~regions[..., None], 0), dim=2, eps=SMALLEST_NORM
        )
        cost = (1 - word_directions @ region_directions.mT) * (words[:, :, None] & regions[:, None])
        plan = _ipot(cost.detach(), words[:, :, None], regions[:, None], beta, iterations)
        return Alignment((cost * plan).sum((1, 2)), plan, cost)


def _ipot(cost: torch.Tensor, words: torch.Tensor, regions: torch.Tensor, beta: float, iterations: int) -> torch.Tensor:
    """`words` is B,T,1 and `regions` is B,1,K. One Sinkhorn step for each proximal step, as in the original."""
    word_mass = words / words.sum(1, keepdim=True).clamp(min=1)
    region_mass = regions / regions.sum(2, keepdim=True).clamp(min=1)
    plan = (words & regions).float()
    # These keep the denominators of empty rows and columns away from zero.
    empty_words, empty_regions = (plan.sum(2, keepdim=True) == 0).float(), (plan.sum(1, keepdim=True) == 0).float()
    kernel = torch.exp(-cost / beta)
    word_scale = word_mass
    for _ in range(iterations):
        plan *= kernel
        plan *= region_mass / ((word_scale * plan).sum(1, keepdim=True) + empty_regions)
        word_scale = word_mass / (plan.sum(2, keepdim=True) + empty_words)
        plan *= word_scale
    return plan
