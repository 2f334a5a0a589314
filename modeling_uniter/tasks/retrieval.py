"""Image-text retrieval, and foils: whether a photo fits its true text better than each false one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import NonNegativeInt, PositiveInt

from ..data.examples import Examples
from ..data.sampling import NONE, Batch, mix
from ..data.tables import FOIL, IMAGE, TEXT
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import UniterForImageTextRetrieval
from ..runtime.errors import UserError
from .collator import Collator
from .objective import MatchingCollator
from .pretrain import CAPTION_COLUMNS, HARD_NEGATIVE_RATE, LINEAR_STEPS
from .recall import RANKS, has_shortlist, match_logits, ranked_by_shortlist, ranked_jointly, with_mean
from .running import Inputs, Network
from .task import MARGIN, SHARED_COLUMNS, Judgement, Metrics, Record, Setting, Task, means_of

JOINT = "joint_"  # before the figures of scoring every pair, where the checkpoint itself ranks by a shortlist
RECALL_NAMES = [*(f"{side}_r{rank}" for side in ("image", "text") for rank in RANKS), "mean_recall"]
TIE = 1e-4  # equal inputs in different batches may differ in the last bits


@dataclass
class RetrievalCollator(MatchingCollator):
    """Each example becomes its true pair, `num_negatives` pairs with a wrong photo and as many with a wrong caption.

    With `config.num_hard_negatives`, the two kinds form a group each, so that the model mines both directions.

    Args:
        num_negatives: Wrong pairs of each kind.
        all_pairs: Evaluate by scoring every pair jointly, even if the model has a shortlist.
    """

    num_negatives: int = 1
    all_pairs: bool = False

    def collate(self, examples: Examples, batch: Batch, objective: str) -> Inputs:
        negatives, count = self.negatives(examples), self.num_negatives
        anchors, seeds = batch.indices.repeat(count), mix(batch.seeds[:, None], np.arange(count)).ravel()
        wrong_photos = self.wrong_photos(examples, anchors, seeds).reshape(-1, count)
        wrong_rows = negatives.wrong_captions(anchors, seeds).reshape(-1, count)
        pairs = []
        for row, its_photos, its_rows in zip(batch.indices, wrong_photos, wrong_rows, strict=True):
            photo = examples.photos[row, 0]
            pairs += [(row, photo), *((row, other) for other in its_photos if other != NONE)]
            if self.config.num_hard_negatives:
                pairs.append((row, photo))
            pairs += [(other, photo) for other in its_rows if other != NONE]
        return self.pair_inputs(examples, *np.array(pairs).T)

    def training_lengths(self, examples: Examples, batch: Batch, objective: str) -> np.ndarray:
        """An upper bound, since any caption or photo may be drawn."""
        longest = self.text_lengths(examples).max() + examples.catalog["num_regions"].max()
        return np.full(len(batch.indices), longest * (2 * self.num_negatives + 2))

    def check_training(self, examples: Examples, mix: Mapping[str, float]) -> None:
        super().check_training(examples, mix)
        if self.config.num_hard_negatives > self.num_negatives:
            raise UserError(
                f"num_hard_negatives ({self.config.num_hard_negatives}) cannot exceed num_negatives "
                f"({self.num_negatives}), the pool that they are chosen from."
            )
        self.require_negatives(examples)


class Retrieval(Task):
    name = "retrieval"
    columns = CAPTION_COLUMNS
    model_class = UniterForImageTextRetrieval
    collator_class = RetrievalCollator
    metric_class = "Recall"
    settings = {
        "num_negatives": Setting(PositiveInt, "wrong photos, and wrong captions, drawn for each pair"),
        "num_hard_negatives": Setting(NonNegativeInt, "train on only this many best-scoring ones of each kind"),
        "margin": MARGIN,
        "all_pairs": Setting(bool, "evaluate by scoring every pair jointly, even if there is a shortlist"),
        "hard_negative_rate": HARD_NEGATIVE_RATE,
        "linear_steps": LINEAR_STEPS,
    }
    also_runs = ("pretrain", "foils")
    matches = True
    has_sigmoids = True
    purpose = "scores how well a sentence fits a photo, for search"
    reading = "logits.sigmoid().item()"

    def metric_names(self, collator: Collator, examples: Examples) -> list[str]:
        return [JOINT * _stands_still(collator) + name for name in reversed(RECALL_NAMES)]

    def metric_to_follow(self, wanted: str | None, collator: Collator, examples: Examples) -> str:
        """A shortlist's figures stand still in training: the joint score gets its weight only at the end."""
        if wanted:
            wanted = JOINT * _stands_still(collator) + wanted.removeprefix("eval_").removeprefix(JOINT)
        return super().metric_to_follow(wanted, collator, examples)

    def headline(self, metrics: Metrics) -> dict[str, float]:
        recall = {side: [metrics[f"{side}_r{rank}"] for rank in RANKS] for side in ("image", "text")}
        return {f"{side}_retrieval": float(np.mean(values)) for side, values in recall.items()}

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        (row,) = examples.rows([index])
        return {"image": row["image"], "text": row["text"], "score": float(logits[0])}

    def ranked(
        self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig, top_k: int | None
    ) -> list[Record]:
        return [{"label": "match", "score": float(logits[0].sigmoid())}]

    def evaluate(self, model: Network, collator: Collator, examples: Examples, tokens: int) -> Metrics:
        return self.review(model, collator, examples, tokens)[0]

    def review(self, model: Network, collator: Collator, examples: Examples, tokens: int) -> tuple[Metrics, Judgement]:
        """A text is a mistake where another photo comes first: the worse, the further that leads the runner-up."""
        if _uses_shortlist(collator):
            lists, notes = ranked_by_shortlist(model, collator, examples, tokens)
        else:
            lists, notes = ranked_jointly(model, collator, examples, tokens), {}
        own, leaders = examples.photos[:, 0], lists.for_texts.scores.sort(descending=True).values[:, :2]
        given, truth = (examples.keys.take(places).to_pylist() for places in (lists.for_texts.best_first()[:, 0], own))
        finds, lead = lists.finds(own), (leaders[:, 0] - leaders[:, -1]).tolist()
        means = means_of(finds)
        judged = Judgement(finds["image_r1"], lead, given, truth, lambda rows: with_mean(means(rows)), has_photos=True)
        return lists.recalls(own) | notes, judged

    def validate(self, model: Network, collator: Collator, examples: Examples, tokens: int) -> Metrics:
        own = examples.photos[:, 0]
        joint = ranked_jointly(model, collator, examples, tokens).recalls(own) if _stands_still(collator) else {}
        return self.evaluate(model, collator, examples, tokens) | {JOINT + name: joint[name] for name in joint}


def _uses_shortlist(collator: Collator) -> bool:
    return has_shortlist(collator.config) and not getattr(collator, "all_pairs", False)


def _stands_still(collator: Collator) -> bool:
    return _uses_shortlist(collator) and not collator.config.is_grounded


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
        groups, records = np.split(match_logits(model, collator, texts, tokens).numpy(), bounds[1:-1]), []
        for row, scores in zip(examples.rows(np.arange(len(examples))), groups, strict=True):
            true, foils = scores[0], scores[1:]
            is_right = bool((true > foils + TIE).all()) if len(foils) else None
            record = {"id": row["id"], "is_right": is_right, "score": float(true), "foil_scores": foils.tolist()}
            records.append(record | {"logits": scores.tolist()} if with_logits else record)
        return records

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        credit = np.array([record["is_right"] for record in predictions], np.float64)
        best = [np.argmax(record["foil_scores"]) for record in predictions]
        given = [foils[place] for foils, place in zip(examples.each("foil"), best, strict=True)]
        lead = [max(record["foil_scores"]) - record["score"] for record in predictions]
        return Judgement(credit, lead, given, examples.values("text"), means_of({"accuracy": credit}))
