"""Classifying by the classes' names alone, with a model that matches texts to photos."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from ..data.columns import separated
from ..data.examples import Examples
from ..model.configuration_uniter import UniterConfig
from ..runtime.errors import UserError
from .classification import SINGLE, Classification, encoded_labels
from .collator import Collator
from .judgement import Judgement
from .labels import plain_label
from .running import Network
from .task import Metrics, Record, label_fields
from .vectors import match_logits

TEMPLATE = "a photo of {}"
MOST_LABELS = 10_000
PAIRS_AT_ONCE = 1 << 16


class ZeroShot(Classification):
    """It reads and answers as `classification` does, so its own config stands in for the model's."""

    name = "retrieval"

    def __init__(self, labels: str | Sequence[object], template: str = TEMPLATE) -> None:
        given = separated(labels) if isinstance(labels, str) else [str(label).strip() for label in labels]
        names = list({plain_label(name): name for name in given if name}.values())
        if not 2 <= len(names) <= MOST_LABELS or "{}" not in template:
            raise UserError(f"Give 2 to {MOST_LABELS:,} different labels, and a template that holds {{}}.")
        self.sentences = pa.array([template.replace("{}", name.replace("_", " ")) for name in names])
        self.config = UniterConfig(problem_type=SINGLE, **label_fields(names))

    def check(self, collator: Collator, examples: Examples, targets: bool) -> None:
        if targets:
            self.require_targets(examples)
            encoded_labels(examples, self.config)

    def predict(
        self, model: Network, collator: Collator, examples: Examples, tokens: int, with_logits: bool = False
    ) -> list[Record]:
        count, rows = len(self.sentences), np.arange(len(examples))

        def logits_of(part: np.ndarray) -> torch.Tensor:
            pairs = examples.select(part.repeat(count))
            pairs = pairs.with_column("text", self.sentences.take(np.tile(np.arange(count), len(part))))
            pairs = pairs.with_column("image", examples.keys.take(examples.photos[part, 0].repeat(count)))
            return match_logits(model, collator, pairs, tokens).view(-1, count)

        logits = torch.cat(list(map(logits_of, np.array_split(rows, len(rows) * count // PAIRS_AT_ONCE + 1))))
        return [
            {"id": row["id"]}
            | self.decode(scores, examples, index, self.config)
            | ({"logits": self.named_logits(scores, examples, index, self.config)} if with_logits else {})
            for index, (row, scores) in enumerate(zip(examples.rows(rows), logits, strict=True))
        ]

    def score(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Metrics:
        return super().score(predictions, examples, self.config)

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        return super().judge(predictions, examples, self.config)
