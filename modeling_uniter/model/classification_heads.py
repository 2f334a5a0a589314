"""Heads that classify the pooled state: question answering, entailment and a user's own labels."""

import torch
from torch import nn
from torch.nn import functional
from transformers.utils import add_end_docstrings, can_return_tuple

from .addition import Pair
from .configuration_uniter import UniterConfig
from .inputs import SHARED_ARGUMENTS, PhotoInputs, TextInputs
from .layers import two_layer_head
from .losses import classification_loss, sigmoid_loss, with_label_offsets
from .uniter_model import UniterClassifierOutput, UniterModel, UniterPreTrainedModel, UniterSoftmaxOutput

ENTAILMENT_LABELS = ("contradiction", "entailment", "neutral")


class UniterForVisualQuestionAnswering(UniterPreTrainedModel):
    """Answers a question about a photo, from a fixed list.

    Args:
        config: Its `id2label` names the answers.
    """

    tasks = ("vqa",)
    smooths_labels = True
    _auto_class = "AutoModelForVisualQuestionAnswering"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.uniter = UniterModel(self.config)
        self.vqa_output = two_layer_head(config, config.hidden_size, 2 * config.hidden_size, config.num_labels)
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
        """`logits` are B,answers, each for a sigmoid.

        Args:
            labels: B,answers, soft scores in 0–1.

        Example:
            >>> logits = model(**processor(images="photo.jpg", text="What colour is the bus?")).logits
            >>> answer = model.config.id2label[logits.argmax().item()]
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        encoded, pair = self.encode_pair(text, photo, output_attentions, output_hidden_states)
        logits = self.amend(self.vqa_output(encoded.pooler_output), pair)
        loss = None if labels is None else sigmoid_loss(logits, labels, self.config)
        return UniterClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)


class UniterForVisualEntailment(UniterPreTrainedModel):
    """Tells whether a photo contradicts a sentence, entails it, or does neither.

    Args:
        config: Other labels than those three may be given. With a `problem_type`, the loss is that type's.
    """

    tasks = ("entailment",)
    default_labels = ENTAILMENT_LABELS
    smooths_labels = True
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.uniter = UniterModel(self.config)
        # The original reuses VQA's head and loss, and so its name.
        self.vqa_output = two_layer_head(config, config.hidden_size, 2 * config.hidden_size, self.config.num_labels)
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
        """`logits` are B,3.

        Args:
            labels: B: 0 for contradiction, 1 for entailment, 2 for neutral.

        Example:
            >>> logits = model(**processor(images="photo.jpg", text="The bus is empty.")).logits
            >>> verdict = model.config.id2label[logits.argmax().item()]
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        encoded = self.run_encoder(text, photo, output_attentions, output_hidden_states)
        logits, loss = self.vqa_output(encoded.pooler_output), None
        if labels is not None and self.config.problem_type is None:
            loss = sigmoid_loss(logits, functional.one_hot(labels, logits.shape[1]), self.config)
        elif labels is not None:
            loss = classification_loss(logits, labels, self.config)
        return UniterClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)


class UniterForSequenceClassification(UniterPreTrainedModel):
    """Gives a photo, with a text that may be empty, a user's own labels or numbers.

    Args:
        config: Its `problem_type` picks the loss; unset, that follows from the labels as in BERT.
    """

    tasks = ("classification",)
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.uniter = UniterModel(self.config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.smooths_labels = config.num_labels > 1 and config.problem_type != "regression"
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
        """`logits` are B,labels.

        Args:
            labels: B indices; or B,labels with 1 for each that applies; or the numbers to predict.

        Example:
            >>> logits = model(**processor(images="photo.jpg", text="Leather boots")).logits
            >>> label = model.config.id2label[logits.argmax().item()]
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        encoded = self.run_encoder(text, photo, output_attentions, output_hidden_states)
        logits = self.amend(self.classifier(self.dropout(encoded.pooler_output)), Pair(text, photo))
        taught = with_label_offsets(logits, self.config) if self.training else logits
        loss = None if labels is None else classification_loss(taught, labels, self.config)
        kind = UniterSoftmaxOutput if self.smooths_labels else UniterClassifierOutput
        return kind(loss, logits, encoded.hidden_states, encoded.attentions)
