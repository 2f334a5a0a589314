"""Foils: does a photo fit its true text better than each false one?"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..data.examples import Examples
from ..data.sampling import Batch
from ..data.tables import FOIL, IMAGE, TEXT
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import UniterForImageTextRetrieval
from .collator import Collator
from .recall import match_logits
from .running import Inputs, Network
from .task import MARGIN, SHARED_COLUMNS, Judgement, Record, Task, means_of

TIE = 1e-4


def spread_out(examples: Examples) -> tuple[Examples, np.ndarray]:
    """A row for each text, the true one before its foils, and where each example's rows start and end."""

    def compute() -> tuple[Examples, np.ndarray]:
        counts = pc.list_value_length(examples.table["foil"]).fill_null(0).to_numpy() + 1
        cells = zip(examples.each("text"), examples.each("foil"), strict=True)
        texts = pa.array([one for text, foils in cells for one in (text, *(foils or ()))], pa.string())
        rows = examples.select(np.arange(len(examples)).repeat(counts))
        images = examples.keys.take(examples.photos[:, 0].repeat(counts))  # they differ from the table's if shuffled
        return rows.with_column("text", texts).with_column("image", images), np.append(0, counts.cumsum())

    return examples.memo("spread out", compute)


@dataclass
class FoilsCollator(Collator):
    """Each example becomes its true pair, followed by a pair for each foil."""

    def collate(self, examples: Examples, batch: Batch, objective: str) -> Inputs:
        texts, bounds = spread_out(examples)
        rows = np.concatenate([np.arange(bounds[index], bounds[index + 1]) for index in batch.indices])
        return self.inputs(texts, rows) | {"labels": torch.from_numpy(np.isin(rows, bounds)).long()}

    def labels(self, examples: Examples, indices: np.ndarray) -> torch.Tensor:
        """Of `inputs`, which has the true texts alone."""
        return torch.ones(len(indices), dtype=torch.long)

    def training_lengths(self, examples: Examples, batch: Batch, objective: str) -> np.ndarray:
        return self.lengths(examples, batch.indices) * np.diff(spread_out(examples)[1])[batch.indices]


class Foils(Task):
    name = "foils"
    columns = (IMAGE, replace(TEXT, stand_in=None), replace(FOIL, target=True), *SHARED_COLUMNS)
    model_class = UniterForImageTextRetrieval
    collator_class = FoilsCollator
    settings = {"margin": MARGIN}
    also_runs = ("retrieval", "pretrain")
    has_sigmoids = True
    purpose = "scores a true sentence about a photo above false ones"
    reading = "logits.sigmoid().item()"

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        """A pipeline scores one text, as that of retrieval does."""
        return {"label": "match", "score": float(logits[0].sigmoid())}

    def predict(
        self, model: Network, collator: Collator, examples: Examples, tokens: int, with_logits: bool = False
    ) -> list[Record]:
        texts, bounds = spread_out(examples)
        groups = np.split(match_logits(model, collator, texts, tokens).numpy(), bounds[1:-1])
        cells = zip(examples.rows(np.arange(len(examples))), groups, strict=True)
        return [
            {
                "id": row["id"],
                "is_right": _is_right(scores),
                "score": float(scores[0]),
                "foil_scores": scores[1:].tolist(),
            }
            | ({"logits": scores.tolist()} if with_logits else {})
            for row, scores in cells
        ]

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        credit = np.array([prediction["is_right"] for prediction in predictions], np.float64)
        given = [
            foils[np.argmax(p["foil_scores"])] for p, foils in zip(predictions, examples.each("foil"), strict=True)
        ]
        lead = [max(prediction["foil_scores"]) - prediction["score"] for prediction in predictions]
        return Judgement(credit, lead, given, examples.values("text"), means_of({"accuracy": credit}))


def _is_right(scores: np.ndarray) -> bool | None:
    """A tie is wrong. Equal inputs in different batches may differ in the last bits."""
    return bool((scores[0] > scores[1:] + TIE).all()) if len(scores) > 1 else None
