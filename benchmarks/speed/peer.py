"""Transformers' VisualBERT under UNITER's heads, so that only the encoders differ.

Its own pre-training head would score every position against the vocabulary, which would make it slower still.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import VisualBertConfig, VisualBertModel

from modeling_uniter import UniterConfig
from modeling_uniter.model.additions import Pair
from modeling_uniter.model.modeling_uniter import UniterModelOutput

SHARED_FIELDS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob"),
)


class PeerEncoder(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        shape = {name: getattr(config, name) for name in SHARED_FIELDS}
        self.model = VisualBertModel(VisualBertConfig(**shape, visual_embedding_dim=config.region_feature_size))
        self.encoder = self.model.encoder
        self.img_embeddings = SimpleNamespace(img_linear=None)  # the regression head looks for adapters there

    def forward(self, input_ids: torch.Tensor, region_features: torch.Tensor, **inputs: Any) -> UniterModelOutput:
        if (masked := inputs.get("masked_regions")) is not None:
            region_features = region_features * ~masked[..., None]
        masks = {"attention_mask": inputs["attention_mask"], "visual_attention_mask": inputs["region_mask"]}
        output = self.model(input_ids, visual_embeds=region_features, **masks)
        text, regions = output.last_hidden_state.tensor_split([input_ids.shape[1]], dim=1)
        return UniterModelOutput(output.last_hidden_state, output.pooler_output.float(), text, regions)


def peer_of(model_class: Any, config: UniterConfig) -> Any:
    model = model_class(config)
    model.uniter = PeerEncoder(config)
    model.encode_pair = lambda *halves, **asked: (model.run_encoder(*halves, **asked), Pair(*halves[:2]))
    if hasattr(model, "cls"):
        model.cls["predictions"].decoder.weight = model.uniter.model.embeddings.word_embeddings.weight
    return model
