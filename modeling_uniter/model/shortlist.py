"""Vectors of texts and photos on their own, whose dot products shortlist the pairs worth scoring jointly."""

from typing import cast

import torch
from torch import nn

from .configuration_uniter import ScoreWeightsEntry, UniterConfig
from .inputs import PhotoInputs, TextInputs
from .linear_path import LinearPath, SentenceEncoder
from .losses import direction
from .uniter_model import Batch, UniterPreTrainedModel

UNWEIGHED = ScoreWeightsEntry(encoder=0.0, rerank=0.0)


class Shortlist:
    """A pair's score is that of the linear path, plus `encoder_weight` times the encoder's cosine.

    A model with neither is not `is_fitted`, and gives the encoder's cosine.
    """

    def __init__(self, model: UniterPreTrainedModel, path: LinearPath | None, weights: ScoreWeightsEntry) -> None:
        self.model, self.path = model, path
        self.encoder_weight, self.rerank_weight = weights["encoder"], weights["rerank"]
        self.is_fitted = path is not None or self.encoder_weight > 0

    def text_vectors(self, inputs: Batch) -> torch.Tensor:
        text, parts = TextInputs.of(inputs), []
        if self.path is not None:
            parts.append(self.path.text_vectors(SentenceEncoder.on(self.model).vectors(text)))
        return self._with_encoder(parts, text, PhotoInputs())

    def photo_vectors(self, inputs: Batch) -> torch.Tensor:
        """`inputs` may have the detector's probabilities as `region_labels`."""
        photo, parts = PhotoInputs.of(inputs), []
        if self.path is not None:
            parts.append(self.path.photo_vectors(self.path.pool(photo, inputs.get("region_labels"))))
        return self._with_encoder(parts, TextInputs(), photo)

    def _with_encoder(self, parts: list[torch.Tensor], text: TextInputs, photo: PhotoInputs) -> torch.Tensor:
        if self.encoder_weight or not parts:
            states = self.model.run_encoder(text, photo, wanted_states=True).last_hidden_state
            parts.append((self.encoder_weight or 1) ** 0.5 * direction(states))
        return torch.cat([part.float() for part in parts], 1)


def score_weights(config: UniterConfig) -> ScoreWeightsEntry:
    return config.entries.get("score_weights", UNWEIGHED)


def has_shortlist(config: UniterConfig) -> bool:
    return LinearPath.entry in config.entries or score_weights(config)["encoder"] > 0


def shortlist_of(model: nn.Module) -> Shortlist:
    """That of a model that matches texts to photos. An export brings its own."""
    if hasattr(model, "shortlist"):
        return cast(Shortlist, model.shortlist)
    head = cast(UniterPreTrainedModel, model)
    return Shortlist(head, LinearPath.on(head) if LinearPath.is_on(head) else None, score_weights(head.config))
