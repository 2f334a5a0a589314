"""Visual entailment."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import torch

from ..data.examples import Examples
from ..data.table_files import write_document
from ..data.tables import Column, parse_text, plain_label
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import ENTAILMENT_LABELS, UniterForVisualEntailment
from ..runtime.errors import UserError
from ..runtime.options import Options
from .collator import Collator
from .task import Judgement, LabellingTask, Record, Settings, Task, by_agreement, label_fields

_INDICES = {spelling: index for index, name in enumerate(ENTAILMENT_LABELS) for spelling in (name, str(index))}


def _parse_label(cell: object) -> int:
    if (label := plain_label(parse_text(cell))) not in _INDICES:
        raise UserError("the labels are contradiction (0), entailment (1) and neutral (2)")
    return _INDICES[label]


@dataclass
class EntailmentCollator(Collator):
    """Labels are 0 for contradiction, 1 for entailment and 2 for neutral."""


class Entailment(LabellingTask):
    name = "entailment"
    columns = (*Task.columns, Column("label", pa.int64(), _parse_label, target=True))
    model_class = UniterForVisualEntailment
    collator_class = EntailmentCollator
    has_sigmoids = True
    purpose = "tells whether a photo entails a sentence, contradicts it or leaves it open"

    def configure(self, examples: Examples, settings: Settings, previous: UniterConfig | None) -> Options:
        return label_fields(ENTAILMENT_LABELS)

    def probabilities(self, logits: torch.Tensor, config: UniterConfig) -> torch.Tensor:
        return logits.sigmoid() / logits.sigmoid().sum()  # the three were trained as separate sigmoids

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        probabilities = dict(zip(ENTAILMENT_LABELS, self.probabilities(logits, config).tolist(), strict=True))
        return {"label": ENTAILMENT_LABELS[int(logits.argmax())], "probabilities": probabilities}

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        truth = [ENTAILMENT_LABELS[label] for label in examples.each("label")]
        confidence = [max(record["probabilities"].values()) for record in predictions]
        return by_agreement([record["label"] for record in predictions], truth, confidence, has_classes=True)

    def write(self, predictions: list[Record], examples: Examples, path: Path) -> None:
        labels = {str(record["id"]): record.get("label") or {"error": record["error"]} for record in predictions}
        if len(labels) < len(predictions):
            raise UserError("Ids repeat, so a map from id to label would lose rows. Write to a .jsonl file instead.")
        write_document(labels, path)
