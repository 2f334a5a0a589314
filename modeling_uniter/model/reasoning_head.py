"""NLVR2: is a sentence true of two photos?"""

import torch
from torch import nn
from transformers.utils import add_end_docstrings, can_return_tuple

from .configuration_uniter import UNNAMED_LABELS, UniterConfig
from .embeddings import REGION_TYPE
from .inputs import SHARED_ARGUMENTS, PhotoInputs, TextInputs
from .losses import classification_loss
from .uniter_model import UniterClassifierOutput, UniterModel, UniterPreTrainedModel, UniterSoftmaxOutput


class UniterWeightedPool(nn.Module):
    """With "Attention" in its name, Transformers would refuse `set_attn_implementation` to this file's model."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.fc = nn.Sequential(nn.Linear(config.hidden_size, 1), nn.ReLU())
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    def forward(self, states: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        weights = self.fc(states).masked_fill(~real[..., None], -torch.inf).softmax(1)
        return (self.dropout(weights) * states).sum(1)


class UniterForVisualReasoning(UniterPreTrainedModel):
    """Tells whether a sentence is true of two photos, or gives the three other labels.

    Args:
        config: Its `reasoning_head` picks "triplet" (one row with both photos), "pair" (one row for each) or
            "pair-biattn" (the two rows then attend to each other).
    """

    tasks = ("nlvr2",)
    num_types = 3
    new_type_source = REGION_TYPE
    default_labels = UNNAMED_LABELS
    smooths_labels = True
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size, heads, rate = config.hidden_size, config.num_attention_heads, config.attention_probs_dropout_prob
        self.uniter = UniterModel(self.config)
        if config.reasoning_head == "pair-biattn":
            self.attn1, self.attn2 = (nn.MultiheadAttention(size, heads, rate, batch_first=True) for _ in range(2))
            self.fc = nn.Sequential(nn.Linear(2 * size, size), nn.ReLU(), nn.Dropout(config.hidden_dropout_prob))
            self.attn_pool = UniterWeightedPool(config)
        self.nlvr2_output = nn.Linear(size if config.reasoning_head == "triplet" else 2 * size, self.config.num_labels)
        self.post_init()

    @can_return_tuple
    @add_end_docstrings(SHARED_ARGUMENTS)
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
        labels: torch.Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
        text_features: torch.Tensor | None = None,
        region_classes: torch.Tensor | None = None,
    ) -> UniterClassifierOutput:
        """The regions are B,2,K,…, and `logits` are B,2. Hidden states of the pair variants have 2B rows.

        Args:
            labels: B, with 1 for true.

        Example:
            >>> inputs = processor(images=[["left.jpg", "right.jpg"]], text=["Both photos show a dog."])
            >>> is_true = model(**inputs).logits.argmax().item() == 1
        """
        if region_features is None or region_features.ndim != 4 or region_features.shape[1] != 2:
            raise ValueError("This head needs two photos: `region_features` of shape (batch, 2, regions, D).")
        if region_type_ids is None:
            types = torch.tensor([[REGION_TYPE], [self.config.second_image_type]], device=region_features.device)
            region_type_ids = types.expand(region_features.shape[:3])
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        variant = self.config.reasoning_head
        if variant == "triplet":
            photo = photo.map(lambda values: values.flatten(1, 2))
        else:
            text = text.map(lambda values: values.repeat_interleave(2, dim=0))
            photo = photo.map(lambda values: values.flatten(0, 1))
        real = torch.cat([text.real(), photo.real()], dim=1)
        encoded = self.run_encoder(text, photo, output_attentions, output_hidden_states, variant == "pair-biattn")
        if variant == "pair-biattn":
            pooled = self._cross_attend(encoded.last_hidden_state, real)
        else:
            pooled = encoded.pooler_output.unflatten(0, (-1, 2 if variant == "pair" else 1)).flatten(1)
        logits = self.nlvr2_output(pooled)
        loss = None if labels is None else classification_loss(logits, labels, self.config)
        return UniterSoftmaxOutput(loss, logits, encoded.hidden_states, encoded.attentions)

    def _cross_attend(self, states: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """2B,L,H rows to B,2H: each photo's row attends to the other's and is pooled."""
        pooled = []
        for side, attention in enumerate((self.attn1, self.attn2)):
            own, other = states[side::2], states[1 - side :: 2]
            seen, _ = attention(own, other, other, key_padding_mask=~real[1 - side :: 2], need_weights=False)
            pooled.append(self.attn_pool(self.fc(torch.cat([seen, own], dim=2)), real[side::2]))
        return torch.cat(pooled, dim=1)
