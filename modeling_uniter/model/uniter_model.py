"""The bare encoder, and the base class of every UNITER model."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput, can_return_tuple

from .configuration_uniter import NO_SHORTLIST, UniterConfig
from .embeddings import POSITION_SIZE, UniterImageEmbeddings, UniterTextEmbeddings
from .encoder import UniterEncoder
from .packing import Embedded, Packing, Unpacked, tokens_of

REGION_TYPE = 1


class UniterPreTrainedModel(PreTrainedModel):
    config: UniterConfig
    base_model_prefix = "uniter"
    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # our losses are complete; Trainer must not expect them to use its item count
    _supports_sdpa = True
    _no_split_modules = ["UniterLayer"]
    _auto_class = "AutoModel"

    tasks: ClassVar[tuple[str, ...]] = ()

    @property
    def task(self) -> str | None:
        """The registry name of this head's task. The config may still name that of the checkpoint it started from."""
        return self.config.task if self.config.task in self.tasks else next(iter(self.tasks), None)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Also reads a BERT checkpoint, whose encoder has the same names under another prefix."""
        return super().from_pretrained(*args, **({"key_mapping": {r"^bert\.": ""}} | kwargs))

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        self.config.task = self.task
        if self.config.linear_path and not hasattr(self, "linear_path"):  # it was the starting checkpoint's
            self.config.update(NO_SHORTLIST)
        # Transformers adds this class to the map. Earlier heads must go, and `AutoModel` must work without the package.
        self.config.auto_map = {"AutoModel": "uniter_model.UniterModel"}
        super().save_pretrained(*args, **({"save_original_format": False} | kwargs))


@dataclass
class UniterModelOutput(ModelOutput):
    """All in the padded layout, text slots before region slots, with zeros at padding."""

    last_hidden_state: torch.Tensor | None = None  # B,T+K,H
    pooler_output: torch.Tensor | None = None  # B,H
    text_hidden_state: torch.Tensor | None = None  # B,T,H
    region_hidden_state: torch.Tensor | None = None  # B,K,H
    hidden_states: tuple[torch.Tensor, ...] | None = None
    attentions: tuple[torch.Tensor, ...] | None = None


class UniterPooler(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, first_tokens: torch.Tensor) -> torch.Tensor:
        return self.dense(first_tokens).tanh()


class UniterModel(UniterPreTrainedModel):
    """One Transformer over a sentence's words and a photo's regions. Either may be left out."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.embeddings = UniterTextEmbeddings(config)
        self.img_embeddings = UniterImageEmbeddings(config)
        self.encoder = UniterEncoder(config)
        self.pooler = UniterPooler(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embeddings.word_embeddings = value

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
        region_features: torch.Tensor | None = None,
        region_positions: torch.Tensor | None = None,
        region_mask: torch.Tensor | None = None,
        region_type_ids: torch.Tensor | None = None,
        masked_regions: torch.Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
        wanted_states: torch.Tensor | bool = True,
    ) -> UniterModelOutput:
        """
        Args:
            input_ids, attention_mask, token_type_ids: B,T, as in BERT.
            inputs_embeds: B,T,H word vectors in place of `input_ids`.
            region_features: B,K,D, never masked by the caller.
            region_positions: B,K,7: x1, y1, x2, y2, w, h, w·h in 0–1.
            region_mask, region_type_ids: B,K. 1 marks a real region; the type defaults to 1.
            masked_regions: B,K, true where the model must hide the feature.
            wanted_states: B,T+K, true at the slots whose last states will be read, or False if only `pooler_output`
                will be. The last layer then skips the others, which may come back as zeros.
        """
        embedded = self.embed(
            input_ids,
            attention_mask,
            token_type_ids,
            region_features,
            region_positions,
            region_mask,
            region_type_ids,
            masked_regions,
            inputs_embeds,
        )
        return self.encode(*embedded, wanted_states, output_attentions, output_hidden_states)

    def embed(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
        region_features: torch.Tensor | None = None,
        region_positions: torch.Tensor | None = None,
        region_mask: torch.Tensor | None = None,
        region_type_ids: torch.Tensor | None = None,
        masked_regions: torch.Tensor | None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> tuple[Embedded | None, Embedded | None]:
        """The first half of `forward`: the text and the regions, neither of which depends on the other."""
        text = regions = None
        if (words := word_slots(input_ids, inputs_embeds)) is not None:
            if words.ndim != 2:
                raise ValueError(f"The text must have shape (batch, tokens), not {tuple(words.shape)}.")
            real = real_slots(attention_mask, words)
            text = Embedded(
                self._embed_text(words if inputs_embeds is None else inputs_embeds, token_type_ids, real), real
            )
        if region_features is not None:
            real = real_slots(region_mask, region_features)
            tokens = self._embed_regions(region_features, region_positions, region_type_ids, masked_regions, real)
            regions = Embedded(tokens, real)
        return text, regions

    def encode(
        self,
        text: Embedded | None,
        regions: Embedded | None,
        wanted_states: torch.Tensor | bool = True,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> UniterModelOutput:
        """The second half of `forward`."""
        if not (parts := [part for part in (text, regions) if part is not None]):
            raise ValueError("Give `input_ids`, `region_features` or both.")
        if parts[0].real.shape[0] != parts[-1].real.shape[0]:
            raise ValueError(f"The batch has {len(parts[0].real)} texts but {len(parts[-1].real)} photos.")
        all_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        all_weights = self.config.output_attentions if output_attentions is None else output_attentions

        packing = (Unpacked if torch.compiler.is_exporting() else Packing)(torch.cat([p.real for p in parts], dim=1))
        wanted = packing
        if wanted_states is not True and not all_states and not all_weights and self.config.num_hidden_layers:
            wanted = packing.part(None if wanted_states is False else real_slots(wanted_states, packing.real))
        states, hidden_states, attentions = self.encoder(packing.join(parts), packing, wanted, all_states, all_weights)
        pooled = self.pooler(wanted.first_tokens(states))
        if wanted_states is False:
            return UniterModelOutput(pooler_output=pooled, hidden_states=hidden_states, attentions=attentions)
        slots, text_slots = wanted.to_slots(states), 0 if text is None else text.real.shape[1]
        return UniterModelOutput(
            last_hidden_state=slots,
            pooler_output=pooled,
            text_hidden_state=None if text is None else slots[:, :text_slots],
            region_hidden_state=None if regions is None else slots[:, text_slots:],
            hidden_states=hidden_states,
            attentions=attentions,
        )

    def _embed_text(self, text: torch.Tensor, types: torch.Tensor | None, real: torch.Tensor) -> torch.Tensor:
        words, positions = tokens_of(text, real), tokens_of((real.long().cumsum(1) - 1).clamp(min=0), real)
        type_ids = torch.zeros_like(positions) if types is None else tokens_of(types, real)
        if not words.is_floating_point():
            _require_below(words, self.config.vocab_size, "Token id", "Use the tokenizer saved with this checkpoint.")
        _require_below(positions, self.config.max_position_embeddings, "Text position", "Truncate the text.")
        _require_below(type_ids, self.config.type_vocab_size, "Token type", "Raise `type_vocab_size`.")
        return self.embeddings(words, positions, type_ids)

    def _embed_regions(
        self,
        features: torch.Tensor,
        positions: torch.Tensor | None,
        types: torch.Tensor | None,
        masked: torch.Tensor | None,
        real: torch.Tensor,
    ) -> torch.Tensor:
        if features.ndim != 3 or features.shape[2] != self.config.region_feature_size:
            raise ValueError(
                f"`region_features` must have shape (batch, regions, {self.config.region_feature_size}), not "
                f"{tuple(features.shape)}. Use the extractor that this model was trained with."
            )
        if positions is None or positions.shape != (*real.shape, POSITION_SIZE):
            raise ValueError(f"`region_positions` of shape {(*real.shape, POSITION_SIZE)} must come with the features.")
        type_ids = tokens_of(torch.full_like(real, REGION_TYPE, dtype=torch.long) if types is None else types, real)
        _require_below(type_ids, self.config.type_vocab_size, "Region type", "Raise `type_vocab_size`.")
        type_vectors = self.embeddings.token_type_embeddings(type_ids)
        hidden = None if masked is None else tokens_of(masked, real).bool()
        return self.img_embeddings(tokens_of(features, real), tokens_of(positions, real), type_vectors, hidden)


def word_slots(input_ids: torch.Tensor | None, inputs_embeds: torch.Tensor | None) -> torch.Tensor | None:
    """A tensor with one entry for each token, whichever way the text is given."""
    if input_ids is not None and inputs_embeds is not None:
        raise ValueError("Give `input_ids` or `inputs_embeds`, not both.")
    return input_ids if inputs_embeds is None else inputs_embeds[..., 0]


def real_slots(mask: torch.Tensor | None, values: torch.Tensor, dimensions: int = 2) -> torch.Tensor:
    """`mask` as booleans, or all true over the leading dimensions of `values`."""
    shape = values.shape[:dimensions]
    if mask is None:
        return values.new_ones(shape, dtype=torch.bool)
    if mask.shape != shape:
        raise ValueError(f"A mask of shape {tuple(mask.shape)} does not fit inputs of shape {tuple(values.shape)}.")
    return mask.bool()


def _require_below(indices: torch.Tensor, limit: int, what: str, remedy: str) -> None:
    # An embedding's own error names nothing on CPU, and ends the process on GPU.
    if not torch.compiler.is_compiling() and (outside := (indices < 0) | (indices >= limit)).any():
        raise ValueError(f"{what} {int(indices[outside][0])} is outside the model's range 0–{limit - 1}. {remedy}")
