"""Image-text retrieval: one score for a pair, trained to rank true pairs above wrong ones."""

from collections.abc import Collection
from operator import itemgetter

import torch
from torch import nn
from transformers.utils import add_end_docstrings, can_return_tuple

from .addition import Pair
from .configuration_uniter import UNNAMED_LABELS, UniterConfig
from .inputs import SHARED_ARGUMENTS, PhotoInputs, TextInputs
from .layers import without_autocast
from .losses import classification_loss, mean_or_zero
from .uniter_model import Batch, UniterClassifierOutput, UniterModel, UniterModelOutput, UniterPreTrainedModel

MINING_ROWS = 400  # pairs scored at once in the search for hard negatives


class UniterForImageTextRetrieval(UniterPreTrainedModel):
    """Scores how well a text fits a photo.

    Args:
        config: In training, its `num_hard_negatives` keeps only that many best-scoring wrong pairs of each group.
            Given several labels or a `problem_type`, such as grades of relevance, the head classifies each pair.
    """

    tasks = ("retrieval", "foils")
    default_labels = UNNAMED_LABELS
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        width = self.config.num_labels if self.config.has_labels else 1
        self.ranks = width == 1 and self.config.problem_type is None
        self.uniter = UniterModel(self.config)
        self.itm_output = nn.Linear(config.hidden_size, 2)  # only the start of `rank_output`; never trained here
        self.rank_output = nn.Linear(config.hidden_size, width)
        self.post_init()

    @torch.no_grad()
    def start_head(self, missing: Collection[str]) -> None:
        if self.ranks and "rank_output.weight" in missing and "itm_output.weight" not in missing:
            self.rank_output.weight.copy_(self.itm_output.weight[1:])
            self.rank_output.bias.copy_(self.itm_output.bias[1:])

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
        """`logits` are B,1.

        Args:
            labels: B: 1 for a true pair, followed by 0 for each wrong pair that it must beat.

        Example:
            >>> inputs = processor(images=["photo.jpg", "photo.jpg"], text=["a red bus", "two cats"])
            >>> best = model(**inputs).logits.argmax().item()
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        every_logit = None
        if labels is not None and self.ranks and self.training and self.config.num_hard_negatives:
            every_logit = self._score_without_dropout(text, photo, len(labels))
            kept = self.hardest_rows(every_logit, labels)
            text, photo, labels = text.map(lambda rows: rows[kept]), photo.map(lambda rows: rows[kept]), labels[kept]
        logits = self.logits_of(*(both := self.encode_pair(text, photo, output_attentions, output_hidden_states)))
        loss = None if labels is None else self.with_idle(self._loss(logits, labels), self.itm_output)
        logits = logits if every_logit is None else every_logit
        return UniterClassifierOutput(loss, logits, both[0].hidden_states, both[0].attentions)

    def logits_of(self, encoded: UniterModelOutput, pair: Pair) -> torch.Tensor:
        assert encoded.pooler_output is not None
        with without_autocast(encoded.pooler_output):
            logits = self.rank_output(encoded.pooler_output)
        return self.amend(logits, pair) if self.ranks else logits

    def _loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if not self.ranks:
            return classification_loss(logits, labels, self.config)
        scores, true = logits[:, 0].float().sigmoid(), labels == 1
        rival = scores[true][_groups(labels)]
        return mean_or_zero((self.config.margin + scores - rival)[~true].relu())

    def count_loss_terms(self, batch: Batch) -> int | None:
        if not self.ranks:
            return super().count_loss_terms(batch)
        negatives = _groups(batch["labels"]).bincount() - 1
        return int(negatives.clamp(max=self.config.num_hard_negatives or len(batch["labels"])).sum())

    def embed_alone(self, one_modality: Batch) -> Pair:
        """Texts, or one photo, as `score_texts` takes them: embedded once, however many pairs they are in."""
        halves = TextInputs.of(one_modality), PhotoInputs.of(one_modality)
        return Pair(*halves, *self.uniter.embed(*halves))

    def score_texts(self, texts: Pair, photo: Pair) -> torch.Tensor:
        """B: each text's logit with the one photo."""
        assert texts.words is not None and photo.regions is not None
        count = len(texts.words.real)
        repeated = photo.photo.map(lambda values: values.expand(count, *values.shape[1:]))
        pair = self.uniter.join(texts._replace(photo=repeated, regions=photo.regions.repeat(count)))
        return self.logits_of(self.uniter.encode(pair.words, pair.regions, False), pair)[:, -1]

    def hardest_rows(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """For each group, the row of its true pair and then those of its best-scoring wrong pairs."""
        groups = _groups(labels)
        by_score = logits[:, 0].float().masked_fill(labels == 1, torch.inf).argsort(descending=True, stable=True)
        order = by_score[groups[by_score].argsort(stable=True)]
        rank = torch.arange(len(labels), device=labels.device) - (labels == 1).nonzero()[groups, 0]
        return order[rank <= self.config.num_hard_negatives]

    @torch.no_grad()
    def _score_without_dropout(self, text: TextInputs, photo: PhotoInputs, count: int) -> torch.Tensor:
        self.eval()
        try:
            parts = (itemgetter(slice(start, start + MINING_ROWS)) for start in range(0, count, MINING_ROWS))
            return torch.cat([self.logits_of(*self.encode_pair(text.map(part), photo.map(part))) for part in parts])
        finally:
            self.train()
            torch.clear_autocast_cache()  # weights cast without gradient must not be reused by the training pass


def _groups(labels: torch.Tensor) -> torch.Tensor:
    if labels.ndim != 1 or labels[0] != 1:
        raise ValueError(
            "Retrieval labels must be one row of groups, each a 1 (true pair) followed by 0s (wrong pairs)."
        )
    return (labels == 1).cumsum(0) - 1
