"""Scoring a whole table of texts and photos: their vectors, each query's best candidates, and the recall.

Only each query's best candidates are kept, so memory grows with the texts plus the photos, not with their product.
Ties go to the lower index, so equal scores give chance and not a perfect result.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import islice
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import nn

from ..data.examples import Examples
from ..data.sampling import cut_by_tokens
from ..model.configuration_uniter import ScoreWeightsEntry, UniterConfig
from ..model.linear_path import LinearPath, SentenceEncoder
from ..model.modeling_uniter import CONTRASTIVE_TEMPERATURE, Batch, UniterPreTrainedModel, direction
from ..model.packing import PhotoInputs, TextInputs
from ..model.shared_space import COSINE_SCALE, whole_photo
from ..processing.regions import Regions, pad_regions
from ..runtime.errors import UserError
from .collator import Collator
from .ranking import STEADY_HITS, Query, Ranked, Ranking, Things, highest
from .ranking_steps import has_steps, kept_things, photo_arrays, steps_of
from .running import EVALUATION_TOKENS, Inputs, Network, forward, on_device, progress, run_batches

logger = logging.getLogger(__name__)

Embed = Callable[[Inputs], torch.Tensor]

DEPTH = 16  # candidates of a query that are kept, and that the joint model re-ranks
RANKS = (1, 5, 10)
BLOCK_SCORES = 1 << 22
CACHED_PHOTOS, CACHED_BLOCKS = 5000, 32
UNWEIGHED = ScoreWeightsEntry(encoder=0.0, rerank=0.0)


class Reranking(NamedTuple):
    """How the joint score changes a candidate's similarity."""

    weight: float
    replaces: bool = False  # the joint score holds the similarity already

    @classmethod
    def of(cls, config: UniterConfig) -> Self:
        return cls(1 / COSINE_SCALE, True) if config.is_aligned else cls(score_weights(config)["rerank"])

    def __call__(self, similarities: torch.Tensor, joint: torch.Tensor) -> torch.Tensor:
        """The final scores of a query's candidates. None falls, so all stay above those that were not re-ranked."""
        changes = self.weight * joint - self.replaces * similarities
        return similarities + (changes - changes.amin(-1, keepdim=True))


class AlignedShortlist:
    """The dual encoder's own vectors, which need no fitting."""

    is_fitted = True

    def text_vectors(self, inputs: Batch) -> torch.Tensor:
        return inputs["text_features"]

    def photo_vectors(self, inputs: Batch) -> torch.Tensor:
        return whole_photo(PhotoInputs.of(inputs))


class Shortlist:
    """A pair's score is that of the linear path, plus `encoder_weight` times the encoder's cosine.

    A model with neither is not `is_fitted`, and gives the encoder's cosine.
    """

    def __init__(self, model: UniterPreTrainedModel, path: LinearPath | None, weights: ScoreWeightsEntry) -> None:
        self.model, self.path, self.encoder_weight = model, path, weights["encoder"]
        self.is_fitted = path is not None or self.encoder_weight > 0

    def text_vectors(self, inputs: Batch) -> torch.Tensor:
        text, parts = TextInputs.of(inputs), []
        if self.path is not None:
            parts.append(self.path.text_vectors(SentenceEncoder.on(self.model).vectors(text)))
        return self._with_encoder(parts, text, PhotoInputs())

    def photo_vectors(self, inputs: Batch) -> torch.Tensor:
        """`inputs` may have the detector's probabilities as `region_classes`."""
        photo, parts = PhotoInputs.of(inputs), []
        if self.path is not None:
            parts.append(self.path.photo_vectors(self.path.pool(photo, photo.region_classes)))
        return self._with_encoder(parts, TextInputs(), photo)

    def _with_encoder(self, parts: list[torch.Tensor], text: TextInputs, photo: PhotoInputs) -> torch.Tensor:
        if self.encoder_weight or not parts:
            states = self.model.run_encoder(text, photo, wanted_states=True).last_hidden_state
            parts.append((self.encoder_weight or 1) ** 0.5 * direction(states))
        return torch.cat([part.float() for part in parts], 1)


def score_weights(config: UniterConfig) -> ScoreWeightsEntry:
    return config.entries.get("score_weights", UNWEIGHED)


def has_shortlist(config: UniterConfig) -> bool:
    return config.is_aligned or LinearPath.entry in config.entries or score_weights(config)["encoder"] > 0


def shortlist_of(model: nn.Module) -> Shortlist | AlignedShortlist:
    """That of a model that matches texts to photos. An export brings its own."""
    head = cast(UniterPreTrainedModel, model)
    if head.config.is_aligned:
        return AlignedShortlist()
    if hasattr(model, "shortlist"):
        return cast(Shortlist, model.shortlist)
    return Shortlist(head, LinearPath.on(head) if LinearPath.is_on(head) else None, score_weights(head.config))


class Candidates(NamedTuple):
    """Queries × at most DEPTH. Those with equal scores are in the order of their indices."""

    places: torch.Tensor
    scores: torch.Tensor

    @classmethod
    def best_of(cls, scores: torch.Tensor, places: torch.Tensor) -> Self:
        """`places` gives each column's index, in ascending order."""
        if not scores.isfinite().all():
            raise UserError("Some retrieval scores are NaN or infinite: the model has diverged.")
        count = min(DEPTH, scores.shape[1])
        lowest = scores.topk(count).values[:, -1:]
        above, tied = scores > lowest, scores == lowest
        chosen = above | (tied & (tied.cumsum(1, dtype=torch.int32) <= count - above.sum(1, keepdim=True)))
        return cls(places.expand_as(scores)[chosen].view(-1, count), scores[chosen].view(-1, count))

    def merged(self, later: Self) -> Self:
        return self.best_of(torch.cat([self.scores, later.scores], 1), torch.cat([self.places, later.places], 1))

    def best_first(self) -> np.ndarray:
        return self.places.gather(1, self.scores.argsort(dim=1, descending=True, stable=True)).numpy()


class Shortlists(NamedTuple):
    """Each text's best photos, and each photo's best texts."""

    for_texts: Candidates
    for_photos: Candidates

    @classmethod
    def of(cls, scores_of: Callable[[torch.Tensor], torch.Tensor], texts: int, photos: int) -> Self:
        """`scores_of` gives texts × photos for a block of the photos."""
        for_texts, by_block = Candidates(torch.empty(texts, 0, dtype=torch.long), torch.empty(texts, 0)), []
        for block in progress(torch.arange(photos).split(max(BLOCK_SCORES // texts, DEPTH)), "Ranking"):
            scores = scores_of(block)
            for_texts = for_texts.merged(Candidates.best_of(scores, block))
            by_block.append(Candidates.best_of(scores.T.contiguous(), torch.arange(texts)))
        return cls(for_texts, Candidates(*map(torch.cat, zip(*by_block, strict=True))))

    @classmethod
    def of_vectors(cls, texts: torch.Tensor, photos: torch.Tensor) -> Self:
        with torch.autocast(texts.device.type, enabled=False):  # half precision would create ties
            return cls.of(lambda block: texts.float() @ photos[block].float().T, len(texts), len(photos))

    def reranked(self, score: Callable[[np.ndarray, np.ndarray], torch.Tensor], reranking: Reranking) -> Self:
        """The same candidates, once `score` has given the joint model's scores of these texts with these photos."""
        texts, photos = (torch.arange(len(side.places))[:, None] for side in self)
        sides = (texts, self.for_texts.places), (self.for_photos.places, photos)
        pairs = torch.cat([torch.stack(torch.broadcast_tensors(*side), 2).view(-1, 2) for side in sides])
        distinct, repeats = pairs.unique(dim=0, return_inverse=True)  # the two directions share many
        joint = score(*distinct.numpy().T)[repeats].split([side.places.numel() for side in self])
        parts = zip(self, joint, strict=True)
        return type(self)(*(Candidates(places, reranking(own, its.view_as(own))) for (places, own), its in parts))

    def finds(self, photo_of_text: np.ndarray) -> dict[str, np.ndarray]:
        """For each text, whether its photo is in its top k (`image_r*`), and its photo has one of its texts in its own.

        The second counts once for each photo, at its first text, and is NaN at the others.
        """
        photos, first_texts = np.unique(photo_of_text, return_index=True)
        finds_photo = self.for_texts.best_first() == photo_of_text[:, None]
        finds_text = photo_of_text[self.for_photos.best_first()[photos]] == photos[:, None]
        finds = {f"image_r{rank}": finds_photo[:, :rank].any(1).astype(float) for rank in RANKS}
        for rank in RANKS:
            finds[f"text_r{rank}"] = np.full(len(photo_of_text), np.nan)
            finds[f"text_r{rank}"][first_texts] = finds_text[:, :rank].any(1)
        return finds

    def recalls(self, photo_of_text: np.ndarray) -> dict[str, float]:
        return with_mean({name: 100 * float(np.nanmean(found)) for name, found in self.finds(photo_of_text).items()})


def with_mean(figures: dict[str, float]) -> dict[str, float]:
    return figures | {"mean_recall": float(np.mean(list(figures.values())))}


def recalls(scores: np.ndarray | torch.Tensor, photo_of_text: np.ndarray) -> dict[str, float]:
    """Those of a whole texts × photos matrix."""
    matrix = torch.as_tensor(scores)
    return Shortlists.of(lambda block: matrix[:, block], *matrix.shape).recalls(photo_of_text)


def in_order(
    model: Network, lengths: np.ndarray, work: Callable[[np.ndarray], torch.Tensor], tokens: int = EVALUATION_TOKENS
) -> torch.Tensor:
    """One row of `work` for each of `lengths`, computed in batches of similar lengths."""
    batches = cut_by_tokens(lengths, tokens)
    rows = torch.cat(run_batches(model, batches, lambda places: work(places).float().cpu()))
    return rows[np.concatenate(batches).argsort()]


def embed_texts(model: Network, collator: Collator, examples: Examples, embed: Embed | None = None) -> torch.Tensor:
    """A row for each example: by default, its shortlist vector."""

    def work(rows: np.ndarray) -> torch.Tensor:
        return (embed or shortlist_of(model).text_vectors)(on_device(model, collator.text_inputs(examples, rows)))

    return in_order(model, collator.text_lengths(examples), work)


def embed_photos(
    model: Network, collator: Collator, examples: Examples, embed: Embed | None = None, photos: np.ndarray | None = None
) -> torch.Tensor:
    """A row for each of `examples.keys`, or for its places `photos`: by default, the shortlist vector."""
    chosen = np.arange(len(examples.keys)) if photos is None else photos

    def work(places: np.ndarray) -> torch.Tensor:
        return embed_regions(model, collator.photos(examples, chosen[places], class_probs=True), embed)

    return in_order(model, examples.catalog["num_regions"][chosen], work)


def embed_regions(model: Network, photos: Sequence[Regions], embed: Embed | None = None) -> torch.Tensor:
    return (embed or shortlist_of(model).photo_vectors)(on_device(model, pad_regions(photos, classes=True)))


def joint_scores(model: Network, inputs: Inputs) -> torch.Tensor:
    """The retrieval head's logit or, which is the same before fine-tuning, ITM's logit for a match."""
    return forward(model, inputs).logits[:, -1].float()


def score_pairs(
    model: Network, collator: Collator, examples: Examples, rows: np.ndarray, photos: np.ndarray, tokens: int
) -> torch.Tensor:
    def work(places: np.ndarray) -> torch.Tensor:
        regions = collator.photo_inputs(examples, photos[places])
        return joint_scores(model, collator.text_inputs(examples, rows[places]) | regions)

    return in_order(
        model, collator.text_lengths(examples)[rows] + examples.catalog["num_regions"][photos], work, tokens
    )


def match_logits(model: Network, collator: Collator, examples: Examples, tokens: int) -> torch.Tensor:
    """Each text against its own photo, scored as search would, and scaled for a softmax among one photo's texts."""
    photos, reranking = examples.photos[:, 0], Reranking.of(model.config)
    joint = partial(score_pairs, model, collator, examples, np.arange(len(examples)), photos, tokens)
    if reranking.replaces or not shortlist_of(model).is_fitted:
        return joint()
    scores = (embed_texts(model, collator, examples) * embed_photos(model, collator, examples)[photos]).sum(1)
    return (reranking(scores, joint()) if reranking.weight else scores) / CONTRASTIVE_TEMPERATURE


def ranked_jointly(model: Network, collator: Collator, examples: Examples, tokens: int) -> Shortlists:
    """Every text is scored against every photo, as in the paper."""
    logger.info("Scoring %d texts against %d photos.", len(examples), len(examples.keys))
    groups = cut_by_tokens(collator.text_lengths(examples) + int(examples.catalog["num_regions"].mean()), tokens)

    @cache  # filled inside `run_batches`, where dropout is off
    def texts(group: int) -> object:
        return model.embed_alone(on_device(model, collator.text_inputs(examples, groups[group])))

    def column(photo: int) -> torch.Tensor:
        regions = model.embed_alone(on_device(model, collator.photo_inputs(examples, np.array([photo]))))
        scores = torch.empty(len(examples))
        for group, rows in enumerate(groups):
            scores[rows] = model.score_texts(texts(group), regions).float().cpu()
        return scores

    shape = len(examples), len(examples.keys)
    return Shortlists.of(lambda block: torch.stack(run_batches(model, block.tolist(), column), 1), *shape)


def ranked_by_shortlist(
    model: Network, collator: Collator, examples: Examples, tokens: int
) -> tuple[Shortlists, dict[str, object]]:
    """As a search would rank, with a word on how, and the figures of the shortlist alone where that is not all."""
    vectors = embed_texts(model, collator, examples), embed_photos(model, collator, examples)
    lists, reranking = Shortlists.of_vectors(*vectors), Reranking.of(model.config)
    if not reranking.weight:
        return lists, {"scoring": "shortlist"}
    alone = lists.recalls(examples.photos[:, 0])
    first_stage = {f"shortlist_{name}": alone[name] for name in ("image_r1", "text_r1", "mean_recall")}
    if has_steps(model):
        lists, scoring = _as_searched(model, collator, examples, *(one.numpy() for one in vectors)), "as in a search"
    else:
        lists = lists.reranked(partial(score_pairs, model, collator, examples, tokens=tokens), reranking)
        scoring = f"shortlist, with its best {DEPTH} re-ranked"
    return lists, {**first_stage, "scoring": scoring}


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
    scored = {(row, hit.place): hit.score for row, hits in enumerate(of_texts) for hit in hits}

    def for_photo(photo: int) -> list[Ranked]:
        def score(rows: np.ndarray) -> np.ndarray:
            inputs = collator.text_inputs(examples, rows) | pad_regions([regions(photo)] * len(rows), True)
            return joint_scores(model, inputs).cpu().numpy()

        ranking, pool = Ranking(score), text_pools[photo]
        known = np.array([scored.get((row, photo), np.nan) for row in pool.tolist()], np.float32)
        is_new = np.isnan(known)
        ranking.add(pool[~is_new], known[~is_new], are_scores=True)
        ranking.add(pool[is_new], text_bounds[photo, is_new])
        return list(islice(ranking, max(RANKS)))

    of_photos = run_batches(model, range(len(photos)), for_photo)
    sides = (torch.tensor(side, dtype=torch.double) for side in (of_texts, of_photos))
    for_texts, for_photos = (Candidates(side[..., 0].long(), side[..., 1].float()) for side in sides)
    return Shortlists(for_texts, for_photos)
