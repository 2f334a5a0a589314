"""Image-text retrieval: one score for a pair, trained to rank true pairs above wrong ones."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from .configuration_uniter import UniterConfig
from .packing import Embedded
from .shortlist import UniterWithShortlist
from .task_model import Inputs, UniterTaskModel, UniterTaskOutput, mean_or_zero
from .uniter_model import UniterModelOutput

MINING_ROWS = 400  # pairs scored at once in the search for hard negatives


class UniterForImageTextRetrieval(UniterTaskModel, UniterWithShortlist):
    """`logits` are B,1. `labels` are B: 1 for a true pair, followed by 0 for each wrong pair that it must beat.

    In training, `config.num_hard_negatives` keeps only that many best-scoring wrong pairs of each group.
    """

    tasks = ("retrieval",)

    def add_head(self, config: UniterConfig) -> None:
        self.itm_output = nn.Linear(config.hidden_size, 2)  # only the start of `rank_output`; never trained here
        self.rank_output = nn.Linear(config.hidden_size, 1)
        if config.linear_path:
            self.add_linear_path(config)

    @torch.no_grad()
    def start_head(self, missing: Collection[str]) -> None:
        if "rank_output.weight" in missing:
            self.rank_output.weight.copy_(self.itm_output.weight[1:])
            self.rank_output.bias.copy_(self.itm_output.bias[1:])

    def score(self, inputs: Inputs) -> tuple[torch.Tensor, UniterModelOutput]:
        encoded = self.uniter(**inputs, wanted_states=False)
        return self.rank_output(encoded.pooler_output), encoded

    def embed_alone(self, one_modality: Mapping[str, Any]) -> Any:
        """Texts, or one photo, as `score_texts` takes them: embedded once, however many pairs they are in."""
        text, regions = self.uniter.embed(**one_modality)
        return regions if text is None else text

    def score_texts(self, texts: Embedded, photo: Embedded) -> torch.Tensor:
        """B: each text's logit with the one photo."""
        return self.rank_output(self.uniter.encode(texts, photo.repeat(len(texts.real)), False).pooler_output)[:, 0]

    def task_loss(self, logits: torch.Tensor, labels: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        scores, true = logits[:, 0].sigmoid(), labels == 1
        rival = scores[true][_groups(labels)]
        return mean_or_zero((self.config.margin + scores - rival)[~true].relu())

    def count_loss_terms(self, batch: Mapping[str, Any]) -> int:
        negatives = _groups(batch["labels"]).bincount() - 1
        return int(negatives.clamp(max=self.config.num_hard_negatives or len(batch["labels"])).sum())

    def run(self, inputs: Inputs, labels: torch.Tensor | None, **outputs_wanted: bool | None) -> UniterTaskOutput:
        if labels is None or not self.training or not self.config.num_hard_negatives:
            return super().run(inputs, labels, **outputs_wanted)
        logits = self._score_without_dropout(inputs, len(labels))
        kept = self.hardest_rows(logits, labels)
        output = super().run({name: rows[kept] for name, rows in inputs.items()}, labels[kept], **outputs_wanted)
        output.logits = logits
        return output

    def hardest_rows(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """For each group, the row of its true pair and then those of its best-scoring wrong pairs."""
        groups = _groups(labels)
        by_score = logits[:, 0].float().masked_fill(labels == 1, torch.inf).argsort(descending=True, stable=True)
        order = by_score[groups[by_score].argsort(stable=True)]
        rank = torch.arange(len(labels), device=labels.device) - (labels == 1).nonzero()[groups, 0]
        return order[rank <= self.config.num_hard_negatives]

    @torch.no_grad()
    def _score_without_dropout(self, inputs: Inputs, count: int) -> torch.Tensor:
        self.eval()
        try:
            parts = (
                {name: rows[start : start + MINING_ROWS] for name, rows in inputs.items()}
                for start in range(0, count, MINING_ROWS)
            )
            return torch.cat([self.score(part | {"return_dict": True})[0] for part in parts])
        finally:
            self.train()
            torch.clear_autocast_cache()  # weights cast without gradient must not be reused by the training pass


def _groups(labels: torch.Tensor) -> torch.Tensor:
    if labels.ndim != 1 or labels[0] != 1:
        raise ValueError(
            "Retrieval labels must be one row of groups, each a 1 (true pair) followed by 0s (wrong pairs)."
        )
    return (labels == 1).cumsum(0) - 1
