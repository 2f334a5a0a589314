"""Referring expressions: which region does a phrase mean?"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .configuration_uniter import UniterConfig
from .task_model import IGNORED, PADDING_SCORE, Inputs, UniterTaskModel, two_layer_head
from .uniter_model import UniterModelOutput, real_slots


class UniterForReferringExpression(UniterTaskModel):
    """`logits` are B,K, with -10000 at padding. `labels` are B region indices; -100 is ignored.

    The loss is a sum over the batch, as in the original.
    """

    tasks = ("referring",)

    def add_head(self, config: UniterConfig) -> None:
        size = config.hidden_size
        self.re_output = nn.Linear(size, 1) if config.referring_layers == 1 else two_layer_head(config, size, size, 1)

    def score(self, inputs: Inputs) -> tuple[torch.Tensor, UniterModelOutput]:
        if "region_features" not in inputs:
            raise ValueError("This head needs `region_features`: it chooses among the regions.")
        encoded = self.uniter(**inputs)
        # On a slice, PyTorch picks its kernel by whether the weights are frozen, and the last bits would differ.
        scores = self.re_output(encoded.region_hidden_state.contiguous()).squeeze(2)
        return scores.masked_fill(~real_slots(inputs.get("region_mask"), scores), PADDING_SCORE), encoded

    def task_loss(self, logits: torch.Tensor, labels: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        if self.config.referring_loss == "cls":
            return functional.cross_entropy(logits, labels, reduction="sum")
        target = labels.clamp(min=0)[:, None]
        wrong = real_slots(inputs.get("region_mask"), logits).scatter(1, target, False)
        hard = torch.rand_like(logits[:, :1]) < self.config.hard_ratio
        preference = torch.where(hard, logits.detach(), torch.rand_like(logits))
        rival = preference.masked_fill(~wrong, -torch.inf).argmax(1, keepdim=True)
        scores = logits.sigmoid()
        hinges = (self.config.margin + scores.gather(1, rival) - scores.gather(1, target)).relu()
        return hinges[wrong.any(1) & (labels != IGNORED)].sum()

    def count_loss_terms(self, batch: Mapping[str, Any]) -> None:
        return None
