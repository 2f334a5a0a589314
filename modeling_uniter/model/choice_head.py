"""Multiple choice, VCR included: each choice is judged right or wrong on its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .configuration_uniter import UniterConfig
from .task_model import (
    PADDING_SCORE,
    Inputs,
    UniterTaskModel,
    UniterTaskOutput,
    is_region_input,
    is_text_input,
    two_layer_head,
    words_in,
)
from .uniter_model import UniterModelOutput


class UniterForMultipleChoice(UniterTaskModel):
    """Text is B,C,T and regions are B,K,…; `logits` are B,C and `labels` B.

    A choice whose attention mask is all zero is padding: it scores -10000 and has no row in the hidden states.
    """

    tasks = ("multiple-choice", "vcr")
    _auto_class = "AutoModelForMultipleChoice"
    num_types = 4

    def add_head(self, config: UniterConfig) -> None:
        self.vcr_output = two_layer_head(config, config.hidden_size, 2 * config.hidden_size, 2, nn.ReLU)

    def score(self, inputs: Inputs) -> tuple[torch.Tensor, UniterModelOutput]:
        """B,C,2: the logits of "wrong" and "right"."""
        real = _real_choices(inputs)
        if torch.compiler.is_exporting():
            return self._score_padding_too(inputs, real)
        questions = real.nonzero()[:, 0]
        text = {name: value[real] for name, value in inputs.items() if is_text_input(name)}
        regions = {name: value[questions] for name, value in inputs.items() if is_region_input(name)}
        encoded = self.uniter(**(inputs | text | regions), wanted_states=False)
        verdicts = self.vcr_output(encoded.pooler_output)
        return verdicts.new_full((*real.shape, 2), PADDING_SCORE).index_put((real,), verdicts), encoded

    def _score_padding_too(self, inputs: Inputs, real: torch.Tensor) -> tuple[torch.Tensor, UniterModelOutput]:
        text = {name: value.flatten(0, 1) for name, value in inputs.items() if is_text_input(name)}
        regions = {
            name: value[:, None].expand(*real.shape, *value.shape[1:]).flatten(0, 1)
            for name, value in inputs.items()
            if is_region_input(name)
        }
        encoded = self.uniter(**(inputs | text | regions), wanted_states=False)
        verdicts = self.vcr_output(encoded.pooler_output).unflatten(0, real.shape)
        return verdicts.masked_fill(~real[..., None], PADDING_SCORE), encoded

    def task_loss(self, logits: torch.Tensor, labels: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        real = _real_choices(inputs)
        return functional.cross_entropy(logits[real], functional.one_hot(labels, real.shape[1])[real])

    def count_loss_terms(self, batch: Mapping[str, Any]) -> int:
        return int(_real_choices(batch).sum())

    def run(self, inputs: Inputs, labels: torch.Tensor | None, **outputs_wanted: bool | None) -> UniterTaskOutput:
        output = super().run(inputs, labels, **outputs_wanted)
        output.logits = output["logits"][..., 1]  # the original ranks choices by this logit alone
        return output


def _real_choices(inputs: Mapping[str, Any]) -> torch.Tensor:
    return words_in(inputs, dimensions=3).any(2)
