"""Heads that classify the pooled state: question answering, entailment and a user's own labels."""

import copy

import torch
from torch import nn
from torch.nn import functional
from transformers import initialization

from .answer_matcher import SHARE, AnswerMatcher, log_odds, question_features
from .configuration_uniter import UniterConfig
from .shortlist import UniterWithShortlist, regions_of, text_of
from .task_model import Inputs, UniterTaskModel, two_layer_head
from .uniter_model import UniterModelOutput
from .vqa_shortcut import Standardiser, VqaShortcut, modality_means

ENTAILMENT_LABELS = ("contradiction", "entailment", "neutral")


class UniterForVisualQuestionAnswering(UniterTaskModel, UniterWithShortlist):
    """`logits` and `labels` are B,answers; the labels are soft scores. `config.id2label` names the answers.

    With `config.answer_matcher`, the encoder's head trains alone, and the two are averaged only in evaluation mode.
    """

    tasks = ("vqa",)
    _auto_class = "AutoModelForVisualQuestionAnswering"

    def add_head(self, config: UniterConfig) -> None:
        self.vqa_output = two_layer_head(config, config.hidden_size, 2 * config.hidden_size, config.num_labels)
        self.shortcut = VqaShortcut(config) if config.vqa_shortcut and "vqa" in self.tasks else None
        if config.answer_matcher and "vqa" in self.tasks:
            self.add_linear_path(config)
            self.matcher = AnswerMatcher(config).requires_grad_(False)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Standardiser):
            initialization.ones_(module.weight)
            initialization.zeros_(module.bias)

    def score(self, inputs: Inputs) -> tuple[torch.Tensor, UniterModelOutput]:
        logits, encoded = self._encoder_score(inputs)
        if self.training or not hasattr(self, "matcher") or "region_features" not in inputs or not text_of(inputs):
            return logits, encoded
        odds = log_odds(self.matcher(self.matcher_features(inputs)).float())
        return logits.lerp(odds.to(logits.dtype), SHARE), encoded

    def matcher_features(self, inputs: Inputs) -> torch.Tensor:
        words, _ = self.sentences.embed(**text_of(inputs))
        assert words is not None
        states = self.sentences.encode(words, None, True, False, False).last_hidden_state
        photos = self.linear_path.map_photos(self.pooled_regions(inputs))
        return question_features(states, words.mean(), photos)

    def _encoder_score(self, inputs: Inputs) -> tuple[torch.Tensor, UniterModelOutput]:
        if self.shortcut is None:
            encoded = self.uniter(**inputs, wanted_states=False)
            return self.vqa_output(encoded.pooler_output), encoded
        text, regions = self.uniter.embed(**text_of(inputs), **regions_of(inputs))
        encoded = self.uniter.encode(
            text, regions, False, inputs.get("output_attentions"), inputs.get("output_hidden_states")
        )
        return self.vqa_output(encoded.pooler_output) + self.shortcut(modality_means(text, regions)), encoded

    def task_loss(self, logits: torch.Tensor, labels: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        return functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="sum") / len(logits)


class UniterForVisualEntailment(UniterForVisualQuestionAnswering):
    """`logits` are B,3 and `labels` B: 0 contradiction, 1 entailment, 2 neutral. The loss is VQA's."""

    tasks = ("entailment",)
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: UniterConfig) -> None:
        if config.num_labels != len(ENTAILMENT_LABELS):
            config = copy.deepcopy(config)
            config.id2label = dict(enumerate(ENTAILMENT_LABELS))
            config.label2id = {name: index for index, name in config.id2label.items()}
        super().__init__(config)

    def task_loss(self, logits: torch.Tensor, labels: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        return super().task_loss(logits, functional.one_hot(labels, logits.shape[1]), inputs)


class UniterForSequenceClassification(UniterTaskModel):
    """A user's own labels. `config.problem_type` picks the loss; unset, it follows from the labels as in BERT."""

    tasks = ("classification",)

    def add_head(self, config: UniterConfig) -> None:
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)

    def score(self, inputs: Inputs) -> tuple[torch.Tensor, UniterModelOutput]:
        encoded = self.uniter(**inputs, wanted_states=False)
        return self.classifier(self.dropout(encoded.pooler_output)), encoded

    def task_loss(self, logits: torch.Tensor, labels: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        problem = self.config.problem_type
        if problem == "regression" or (problem is None and logits.shape[1] == 1):
            return functional.mse_loss(logits, labels.float().view_as(logits))
        if problem == "multi_label_classification" or (problem is None and labels.ndim == 2):
            return functional.binary_cross_entropy_with_logits(logits, labels.float())
        return functional.cross_entropy(logits, labels)
