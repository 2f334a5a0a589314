"""Vectors of texts and photos on their own, whose dot products shortlist the pairs worth scoring jointly."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import initialization

from .configuration_uniter import UniterConfig
from .linear_path import LinearPath, pool_regions
from .task_model import is_region_input, is_text_input
from .uniter_model import UniterModel, UniterPreTrainedModel, real_slots

CONTRASTIVE_TEMPERATURE = 0.05


def text_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if is_text_input(name)}


def regions_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if is_region_input(name) and name != "region_labels"}


def mean_state(encoder: UniterModel, one_modality: Mapping[str, Any]) -> torch.Tensor:
    """B,H of unit length. Padding's states are zero, so the sum points where the mean does."""
    return functional.normalize(encoder(**one_modality, return_dict=True).last_hidden_state.float().sum(1))


def contrastive_loss(logits: torch.Tensor, matches: torch.Tensor) -> torch.Tensor:
    """InfoNCE in both directions over texts × photos. A batch's other true pairs do not count as rivals."""
    own = torch.arange(len(logits), device=logits.device)
    logits = logits.float().masked_fill(matches.bool() & (own[:, None] != own), -torch.inf)
    return (functional.cross_entropy(logits, own) + functional.cross_entropy(logits.T, own)) / 2


class UniterWithShortlist(UniterPreTrainedModel):
    """A pair's shortlist score is that of the linear path, plus `config.encoder_weight` times the encoder's cosine.

    The linear path reads sentences through `sentences`, a frozen copy of the encoder from before training, because
    the joint objectives make the encoder itself a worse sentence model.
    """

    uniter: UniterModel

    def add_linear_path(self, config: UniterConfig) -> None:
        frozen = copy.deepcopy(config)
        frozen.update({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "region_feature_size": 1})
        self.sentences = UniterModel(frozen).requires_grad_(False)
        self.linear_path = LinearPath(config).requires_grad_(False)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, LinearPath):
            for parameter in module.parameters(recurse=False):
                initialization.zeros_(parameter)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        if hasattr(self, "sentences"):
            self.sentences.resize_token_embeddings(*args, **kwargs)
        return super().resize_token_embeddings(*args, **kwargs)

    @property
    def has_shortlist(self) -> bool:
        return bool(self.config.linear_path or self.config.encoder_weight)

    def pooled_regions(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        features, probs = inputs["region_features"], inputs.get("region_labels")
        if probs is not None and probs.shape[2] != self.config.linear_classes:
            probs = None
        real = real_slots(inputs.get("region_mask"), features)
        pooled = pool_regions(features, inputs["region_positions"], real, probs)
        return functional.pad(pooled, (0, 3 * self.config.linear_classes * (probs is None)), value=torch.nan)

    def text_vectors(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        parts = []
        if self.config.linear_path:
            parts.append(self.linear_path.text_vectors(mean_state(self.sentences, text_of(inputs))))
        return self._with_encoder(parts, text_of(inputs))

    def photo_vectors(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        """`inputs` may have the detector's probabilities as `region_labels`."""
        parts = [self.linear_path.photo_vectors(self.pooled_regions(inputs))] if self.config.linear_path else []
        return self._with_encoder(parts, regions_of(inputs))

    def _with_encoder(self, parts: list[torch.Tensor], inputs: Mapping[str, Any]) -> torch.Tensor:
        if self.config.encoder_weight or not parts:
            parts.append((self.config.encoder_weight or 1) ** 0.5 * mean_state(self.uniter, inputs))
        return torch.cat([part.float() for part in parts], 1)
