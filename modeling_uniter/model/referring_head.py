"""Referring expressions: which region does a phrase mean?"""

import torch
from torch import nn
from torch.nn import functional
from transformers.utils import add_end_docstrings, can_return_tuple

from .configuration_uniter import UNNAMED_LABELS, UniterConfig
from .inputs import SHARED_ARGUMENTS, PhotoInputs, TextInputs
from .layers import two_layer_head
from .losses import IGNORED, PADDING_SCORE
from .uniter_model import Batch, UniterClassifierOutput, UniterModel, UniterPreTrainedModel


class UniterForReferringExpression(UniterPreTrainedModel):
    """Picks the region that a phrase means.

    Args:
        config: Its `referring_layers` and `referring_loss` pick the variant. Given labels, such as a phrase's subject
            and object, the head picks a region for each.
    """

    tasks = ("referring",)
    default_labels = UNNAMED_LABELS
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size, roles = config.hidden_size, self.config.num_labels if self.config.has_labels else 1
        self.uniter = UniterModel(self.config)
        has_one_layer = config.referring_layers == 1
        self.re_output = nn.Linear(size, roles) if has_one_layer else two_layer_head(config, size, size, roles)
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
        """`logits` are B,K, or B,labels,K with labels, and -10000 at padding.

        Args:
            labels: The region's index, B or B,labels; -100 is ignored. The loss is a sum, as in the original.

        Example:
            >>> regions = processor.get_extractor()("photo.jpg")
            >>> box = regions.boxes[model(**processor(regions=regions, text="the man on the left")).logits.argmax()]
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        real = photo.real()[:, None]
        encoded, pair = self.encode_pair(text, photo, output_attentions, output_hidden_states, wanted_states=True)
        # On a slice, PyTorch picks its kernel by whether the weights are frozen, and the last bits would differ.
        scores = self.re_output(encoded.region_hidden_state.contiguous()).mT
        scores = self.amend(scores, pair).masked_fill(~real, PADDING_SCORE)
        logits, loss = scores[:, 0] if scores.shape[1] == 1 else scores, None
        if labels is not None:
            targets = labels.long().view(len(scores), -1).expand(scores.shape[:2]).flatten()
            loss = self._loss(scores.float().flatten(0, 1), targets, real.expand_as(scores).flatten(0, 1))
        return UniterClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)

    def _loss(self, logits: torch.Tensor, labels: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        if self.config.referring_loss == "cls":
            return functional.cross_entropy(logits, labels, reduction="sum")
        target = labels.clamp(min=0)[:, None]
        wrong = real.scatter(1, target, False)
        hard = torch.rand_like(logits[:, :1]) < self.config.hard_ratio
        preference = torch.where(hard, logits.detach(), torch.rand_like(logits))
        rival = preference.masked_fill(~wrong, -torch.inf).argmax(1, keepdim=True)
        scores = logits.sigmoid()
        hinges = (self.config.margin + scores.gather(1, rival) - scores.gather(1, target)).relu()
        return hinges[wrong.any(1) & (labels != IGNORED)].sum()

    def count_loss_terms(self, batch: Batch) -> None:
        return None
