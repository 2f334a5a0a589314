"""Image-text retrieval."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from ..data.examples import Examples
from ..data.negatives import NONE
from ..data.sampler import Batch, cut_by_tokens
from ..data.seeding import mix
from ..model.configuration_uniter import UniterConfig
from ..model.retrieval_head import UniterForImageTextRetrieval
from ..processing.regions import pad_regions
from ..runtime.errors import UserError
from .collator import Collator, Inputs
from .pretrain import CAPTION_COLUMNS
from .pretraining_collator import MatchingCollator, negatives_of, require_negatives
from .recall import RANKS, RECALL_NAMES, recalls
from .reranking import DEPTH, Shortlists
from .running import on_device, run_batches
from .soft_losses import sigmoid_divergence
from .task import Metrics, Record, Task
from .vectors import embed_photos, embed_texts

logger = logging.getLogger(__name__)


@dataclass
class RetrievalCollator(MatchingCollator):
    """Each example becomes its true pair, `num_negatives` pairs with a wrong photo and as many with a wrong caption.

    With `config.num_hard_negatives`, the two kinds form a group each, so that the model mines both directions.
    """

    num_negatives: int = 1
    all_pairs: bool = False

    def collate(self, examples: Examples, batch: Batch, objective: str) -> Inputs:
        negatives, count = negatives_of(examples, self), self.num_negatives
        anchors, seeds = batch.indices.repeat(count), mix(batch.seeds[:, None], np.arange(count)).ravel()
        wrong_photos = self.wrong_photos(examples, anchors, seeds).reshape(-1, count)
        wrong_rows = negatives.wrong_captions(anchors, seeds).reshape(-1, count)
        pairs = []
        for row, its_photos, its_rows in zip(batch.indices, wrong_photos, wrong_rows, strict=True):
            photo = examples.photos[row, 0]
            pairs += [(row, photo, 1), *((row, other, 0) for other in its_photos if other != NONE)]
            if self.config.num_hard_negatives:
                pairs.append((row, photo, 1))
            pairs += [(other, photo, 0) for other in its_rows if other != NONE]
        rows, photos, labels = np.array(pairs).T
        inputs = self.text_inputs(examples, rows) | pad_regions(self.photos(examples, photos))
        return inputs | {"labels": torch.tensor(labels)}

    def training_lengths(self, examples: Examples, batch: Batch, objective: str) -> np.ndarray:
        """An upper bound, since any caption or photo may be drawn."""
        longest = self.text_lengths(examples).max() + examples.catalog["num_regions"].max()
        return np.full(len(batch.indices), longest * (2 * self.num_negatives + 2))

    def check_training(self, examples: Examples, mix: Mapping[str, float]) -> None:
        if self.config.num_hard_negatives > self.num_negatives:
            raise UserError(
                f"num_hard_negatives ({self.config.num_hard_negatives}) cannot exceed num_negatives "
                f"({self.num_negatives}), the pool that they are chosen from."
            )
        require_negatives(examples, self)


class Retrieval(Task):
    name = "retrieval"
    columns = CAPTION_COLUMNS
    model_class = UniterForImageTextRetrieval
    collator_class = RetrievalCollator
    metric_class = "Recall"
    settings = ("num_negatives", "num_hard_negatives", "hard_negative_rate", "margin", "linear_steps", "all_pairs")
    also_runs = ("pretrain",)
    matches = True
    purpose = "scores how well a sentence fits a photo, for search"
    reading = "logits.sigmoid().item()"

    def metric_names(self, collator: Any, examples: Examples) -> list[str]:
        return RECALL_NAMES

    def headline(self, metrics: Metrics) -> dict[str, float]:
        recall = {side: [metrics[f"{side}_r{rank}"] for rank in RANKS] for side in ("image", "text")}
        return {f"{side}_retrieval": float(np.mean(values)) for side, values in recall.items()}

    def soft_loss(
        self, student: torch.Tensor, teacher: torch.Tensor, temperature: float, objective: str, config: UniterConfig
    ) -> torch.Tensor:
        return sigmoid_divergence(student, teacher, temperature)

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        (row,) = examples.rows([index])
        return {"image": row["image"], "text": row["text"], "score": float(logits[0])}

    def ranked(
        self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig, top_k: int | None
    ) -> list[Record]:
        return [{"label": "match", "score": float(logits[0].sigmoid())}]

    def evaluate(self, model: Any, collator: Any, examples: Examples, tokens: int) -> Metrics:
        own = examples.photos[:, 0]
        # While the joint score trains, its weight is not yet fitted, and the shortlist would hide its progress.
        if collator.all_pairs or model.training or not model.has_shortlist:
            return recalls(score_all_pairs(model, collator, examples, tokens), own)
        similarities = embed_texts(model, collator, examples) @ embed_photos(model, collator, examples).T
        alone = recalls(similarities.numpy(), own)
        if not (weight := model.config.rerank_weight):
            return alone | {"scoring": "shortlist"}
        reranked = Shortlists.score(model, collator, examples, similarities, tokens).recalls(weight, own)
        first_stage = {f"shortlist_{name}": alone[name] for name in ("image_r1", "text_r1", "mean_recall")}
        return reranked | first_stage | {"scoring": f"shortlist, with its best {DEPTH} re-ranked"}


def score_all_pairs(model: Any, collator: Collator, examples: Examples, tokens: int) -> np.ndarray:
    """Every text against every photo, in float32: half precision would create ties."""
    logger.info("Scoring %d texts against %d photos.", len(examples), len(examples.keys))
    lengths = collator.text_lengths(examples) + int(examples.catalog["num_regions"].mean())
    groups = cut_by_tokens(lengths, tokens)

    @cache  # filled inside `run_batches`, where dropout is off
    def texts(group: int) -> Any:
        return model.embed_alone(on_device(model, collator.text_inputs(examples, groups[group])))

    def work(photo: int) -> np.ndarray:
        regions = model.embed_alone(on_device(model, pad_regions(collator.photos(examples, np.array([photo])))))
        column = np.empty(len(examples), np.float32)
        for group, rows in enumerate(groups):
            column[rows] = model.score_texts(texts(group), regions).float().cpu().numpy()
        return column

    return np.stack(run_batches(model, range(len(examples.keys)), work), axis=1)
