"""Image-text retrieval, and foils: whether a photo fits its true text better than each false one."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import NonNegativeInt, PositiveInt

from ..data.examples import Examples
from ..data.sampling import NONE, Batch, cut_by_tokens, mix
from ..data.tables import FOIL, IMAGE, TEXT
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import UniterForImageTextRetrieval
from ..model.packing import PhotoInputs
from ..processing.regions import pad_regions
from ..runtime.errors import UserError
from .collator import Collator
from .objective import MatchingCollator
from .pretrain import CAPTION_COLUMNS
from .ranking import STEADY_HITS, Query, Ranked, Ranking, Things, highest
from .ranking_steps import has_steps, kept_things, photo_arrays, steps_of
from .recall import (
    DEPTH,
    RANKS,
    RECALL_NAMES,
    Candidates,
    Reranking,
    Shortlists,
    embed_photos,
    embed_texts,
    has_shortlist,
    joint_scores,
    match_logits,
    score_jointly,
    with_mean,
)
from .running import Inputs, Network, on_device, reduce_batches, run_batches
from .task import (
    HARD_NEGATIVE_RATE,
    LINEAR_STEPS,
    MARGIN,
    SHARED_COLUMNS,
    Judgement,
    Metrics,
    Record,
    Setting,
    Task,
    means_of,
)

logger = logging.getLogger(__name__)

JOINT = "joint_"  # before the figures of scoring every pair, where the checkpoint itself ranks by a shortlist
CACHED_PHOTOS, CACHED_BLOCKS = 5000, 32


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
        return _ranked(model, collator, examples, tokens)[0]

    def review(self, model: Network, collator: Collator, examples: Examples, tokens: int) -> tuple[Metrics, Judgement]:
        """A text is a mistake where another photo comes first: the worse, the further that leads the runner-up."""
        metrics, lists = _ranked(model, collator, examples, tokens)
        finds, leaders = lists.finds(examples.photos[:, 0]), lists.for_texts.scores.sort(descending=True).values[:, :2]
        given, truth = (
            examples.keys.take(places).to_pylist()
            for places in (lists.for_texts.best_first()[:, 0], examples.photos[:, 0])
        )
        lead, means = (leaders[:, 0] - leaders[:, -1]).tolist(), means_of(finds)
        return metrics, Judgement(
            finds["image_r1"], lead, given, truth, lambda rows: with_mean(means(rows)), has_photos=True
        )

    def validate(self, model: Network, collator: Collator, examples: Examples, tokens: int) -> Metrics:
        own = examples.photos[:, 0]
        joint = _all_pairs(model, collator, examples, tokens).recalls(own) if _stands_still(collator) else {}
        return self.evaluate(model, collator, examples, tokens) | {JOINT + name: joint[name] for name in joint}


def _uses_shortlist(collator: Collator) -> bool:
    return has_shortlist(collator.config) and not getattr(collator, "all_pairs", False)


def _stands_still(collator: Collator) -> bool:
    return _uses_shortlist(collator) and not collator.config.is_grounded


def _ranked(model: Network, collator: Collator, examples: Examples, tokens: int) -> tuple[Metrics, Shortlists]:
    own = examples.photos[:, 0]
    if not _uses_shortlist(collator):
        return (lists := _all_pairs(model, collator, examples, tokens)).recalls(own), lists
    vectors = embed_texts(model, collator, examples), embed_photos(model, collator, examples)
    alone = (lists := Shortlists.of_vectors(*vectors)).recalls(own)
    if not (reranking := Reranking.of(model.config)).weight:
        return alone | {"scoring": "shortlist"}, lists
    if has_steps(model):
        lists, scoring = _as_searched(model, collator, examples, *(one.numpy() for one in vectors)), "as in a search"
    else:
        lists = lists.reranked(score_jointly(model, collator, examples, lists, tokens), reranking)
        scoring = f"shortlist, with its best {DEPTH} re-ranked"
    first_stage = {f"shortlist_{name}": alone[name] for name in ("image_r1", "text_r1", "mean_recall")}
    return lists.recalls(own) | first_stage | {"scoring": scoring}, lists


def _as_searched(
    model: Network, collator: Collator, examples: Examples, texts: np.ndarray, photos: np.ndarray
) -> Shortlists:
    """The first ten hits of each text and of each photo, given the vectors of both."""
    steps, sizes = steps_of(model)[0], examples.catalog["num_regions"]
    regions = lru_cache(CACHED_PHOTOS)(lambda place: collator.photos(examples, np.array([place]), class_probs=True)[0])
    block = lru_cache(CACHED_BLOCKS)(lambda places: photo_arrays(list(map(regions, places))))
    kept = embed_photos(model, collator, examples, lambda inputs: kept_things(model, PhotoInputs.of(inputs)))
    things = Things([kept.half().numpy()])
    # A photo's candidates are the nearest texts. Their bounds are found with each text's own, while it is read.
    text_pools = np.stack([highest(texts @ vector, STEADY_HITS) for vector in photos])
    pairs = np.argsort(text_pools, axis=None, kind="stable")
    askers = np.split(pairs // text_pools.shape[1], text_pools.ravel()[pairs].searchsorted(np.arange(1, len(texts))))

    def for_text(row: int) -> tuple[list[Ranked], np.ndarray]:
        query = Query(steps, collator.text_inputs(examples, np.array([row]))["input_ids"][0].numpy(), texts[row])
        known = np.full(len(photos), np.nan, np.float32)

        def bounds(places: np.ndarray) -> np.ndarray:
            if len(new := places[np.isnan(known[places])]):
                known[new] = query.bounds(lambda own: block(tuple(own)), new, sizes)  # often the last text's too
            return known[places]

        estimate = partial(query.estimates, lambda vectors: vectors @ photos.T, things)
        hits = query.hits(lambda places: photo_arrays(list(map(regions, places))), sizes, estimate, bounds=bounds)
        return list(islice(hits, max(RANKS))), bounds(askers[row])

    of_texts, its_bounds = zip(*run_batches(model, range(len(texts)), for_text), strict=True)
    text_bounds = np.concatenate(its_bounds)[pairs.argsort()].reshape(text_pools.shape)

    def for_photo(photo: int) -> list[Ranked]:
        def score(rows: np.ndarray) -> np.ndarray:
            inputs = collator.text_inputs(examples, rows) | pad_regions([regions(photo)] * len(rows), True)
            return joint_scores(model, inputs).cpu().numpy()

        (ranking := Ranking(score)).add(text_pools[photo], text_bounds[photo])
        return list(islice(ranking, max(RANKS)))

    of_photos = run_batches(model, range(len(photos)), for_photo)
    sides = (torch.tensor(side, dtype=torch.double) for side in (of_texts, of_photos))
    for_texts, for_photos = (Candidates(side[..., 0].long(), side[..., 1].float()) for side in sides)
    return Shortlists(for_texts, for_photos, torch.arange(len(photos)))


def _all_pairs(model: Network, collator: Collator, examples: Examples, tokens: int) -> Shortlists:
    """Every text is scored against every photo, as in the paper."""
    logger.info("Scoring %d texts against %d photos.", len(examples), len(examples.keys))
    lengths = collator.text_lengths(examples) + int(examples.catalog["num_regions"].mean())
    groups = cut_by_tokens(lengths, tokens)

    @cache  # filled inside `reduce_batches`, where dropout is off
    def texts(group: int) -> object:
        return model.embed_alone(on_device(model, collator.text_inputs(examples, groups[group])))

    def work(photos: torch.Tensor) -> Shortlists:
        scores = torch.empty(len(examples), len(photos))
        for column, photo in enumerate(photos.numpy()[:, None]):
            regions = model.embed_alone(on_device(model, collator.photo_inputs(examples, photo)))
            for group, rows in enumerate(groups):
                scores[rows, column] = model.score_texts(texts(group), regions).float().cpu()
        return Shortlists.of_scores(scores, photos)

    blocks = torch.arange(len(examples.keys)).split(DEPTH)
    return reduce_batches(model, blocks, work, Shortlists.joined)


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
