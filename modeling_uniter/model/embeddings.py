"""Words and regions to vectors, of real tokens only."""

import torch
from torch import nn

from .configuration_uniter import UniterConfig
from .inputs import PhotoInputs, TextInputs
from .layers import Dropout
from .packing import Embedded, tokens_of

POSITION_SIZE = 7
REGION_TYPE = 1


class UniterTextEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.config = config
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=config.pad_token_id)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, text: TextInputs) -> Embedded:
        real, words = text.real(), text.inputs_embeds
        if text.input_ids is not None:
            ids = text.input_ids * real  # B,T, as tools that hook the word table expect
            _require_below(ids, self.config.vocab_size, "Token id", "Use the tokenizer saved with this checkpoint.")
            words = self.word_embeddings(ids)
        assert words is not None
        positions = tokens_of((real.long().cumsum(1) - 1).clamp(min=0), real)
        _require_below(positions, self.config.max_position_embeddings, "Text position", "Truncate the text.")
        types = self.type_vectors(text.token_type_ids, real, 0)
        total = tokens_of(words, real) + self.position_embeddings(positions) + types
        return Embedded(self.dropout(self.LayerNorm(total)), real)

    def type_vectors(self, types: torch.Tensor | None, real: torch.Tensor, default: int) -> torch.Tensor:
        """Words and regions share one table of types."""
        type_ids = tokens_of(torch.full_like(real, default, dtype=torch.long) if types is None else types, real)
        _require_below(type_ids, self.config.type_vocab_size, "Token type", "Raise `type_vocab_size`.")
        return self.token_type_embeddings(type_ids)


class UniterImageEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig, feature_size: int) -> None:
        super().__init__()
        self.feature_size = feature_size
        self.img_linear = nn.Linear(feature_size, config.hidden_size)
        self.img_layer_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.pos_linear = nn.Linear(POSITION_SIZE, config.hidden_size)
        self.pos_layer_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        # Row 1 stands in for a masked feature. Row 0 is never read; it keeps the original's shape.
        self.mask_embedding = nn.Embedding(2, feature_size, padding_idx=0)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, photo: PhotoInputs, type_vectors: torch.Tensor) -> Embedded:
        features, positions, real = photo.region_features, photo.region_positions, photo.real()
        assert features is not None
        if features.ndim != 3 or features.shape[2] != self.feature_size:
            raise ValueError(
                f"`region_features` must have shape (batch, regions, {self.feature_size}), not "
                f"{tuple(features.shape)}. Use the extractor that this model was trained with."
            )
        if positions is None or positions.shape != (*real.shape, POSITION_SIZE):
            raise ValueError(f"`region_positions` of shape {(*real.shape, POSITION_SIZE)} must come with the features.")
        features, positions = (tokens_of(values, real).to(type_vectors.dtype) for values in (features, positions))
        if photo.masked_regions is not None:
            stand_in = self.mask_embedding(real.new_ones(1, dtype=torch.long))
            features = torch.where(tokens_of(photo.masked_regions, real).bool()[..., None], stand_in, features)
        appearance = self.img_layer_norm(self.img_linear(features))
        place = self.pos_layer_norm(self.pos_linear(positions))
        return Embedded(self.dropout(self.LayerNorm(appearance + place + type_vectors)), real)


def _require_below(indices: torch.Tensor, limit: int, what: str, remedy: str) -> None:
    # An embedding's own error names nothing on CPU, and ends the process on GPU.
    if not torch.compiler.is_compiling() and (outside := (indices < 0) | (indices >= limit)).any():
        raise ValueError(f"{what} {int(indices[outside][0])} is outside the model's range 0–{limit - 1}. {remedy}")
