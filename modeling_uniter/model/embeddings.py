"""Words and regions to vectors. Both modules take real tokens only, without a batch dimension."""

import torch
from torch import nn

from .configuration_uniter import UniterConfig
from .dropout import Dropout

POSITION_SIZE = 7


class UniterTextEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=config.pad_token_id)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, words: torch.Tensor, positions: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        """`words` are N ids, or N,H vectors that stand in for their embeddings."""
        vectors = words if words.is_floating_point() else self.word_embeddings(words)
        total = vectors + self.position_embeddings(positions) + self.token_type_embeddings(types)
        return self.dropout(self.LayerNorm(total))


class UniterImageEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.img_linear = nn.Linear(config.region_feature_size, config.hidden_size)
        self.img_layer_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.pos_linear = nn.Linear(POSITION_SIZE, config.hidden_size)
        self.pos_layer_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        # Row 1 stands in for a masked feature. Row 0 is never read; it keeps the original's shape.
        self.mask_embedding = nn.Embedding(2, config.region_feature_size, padding_idx=0)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(
        self, features: torch.Tensor, positions: torch.Tensor, type_vectors: torch.Tensor, masked: torch.Tensor | None
    ) -> torch.Tensor:
        features, positions = features.to(type_vectors.dtype), positions.to(type_vectors.dtype)
        if masked is not None:
            stand_in = self.mask_embedding(masked.new_ones(1, dtype=torch.long))
            features = torch.where(masked[..., None], stand_in, features)
        appearance = self.img_layer_norm(self.img_linear(features))
        place = self.pos_layer_norm(self.pos_linear(positions))
        return self.dropout(self.LayerNorm(appearance + place + type_vectors))
