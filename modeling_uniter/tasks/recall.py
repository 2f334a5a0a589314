"""Scoring a whole table of texts and photos: their vectors, each query's best candidates, and the recall.

Only each query's best candidates are kept, so memory grows with the texts plus the photos, not with their product.
Ties go to the lower index, so equal scores give chance and not a perfect result.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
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
from .running import EVALUATION_TOKENS, Inputs, Network, forward, on_device, run_batches

Embed = Callable[[Inputs], torch.Tensor]

DEPTH = 16  # candidates of a query that are kept, and that the joint model re-ranks
RANKS = (1, 5, 10)
RECALL_NAMES = [*(f"{side}_r{rank}" for side in ("image", "text") for rank in RANKS), "mean_recall"]
BLOCK_SCORES = 1 << 22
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


def similarities(texts: torch.Tensor, photos: torch.Tensor) -> torch.Tensor:
    """Texts × photos, in float32 even under autocast: half precision would create ties."""
    with torch.autocast(texts.device.type, enabled=False):
        return texts.float() @ photos.float().T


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

    def merged(self, other: Self) -> Self:
        places, order = torch.cat([self.places, other.places], 1).sort(1)
        return self.best_of(torch.cat([self.scores, other.scores], 1).gather(1, order), places)

    def best_first(self) -> np.ndarray:
        return self.places.gather(1, self.scores.argsort(dim=1, descending=True, stable=True)).numpy()


class Shortlists(NamedTuple):
    """Each text's best photos, and the best texts of each of `photos`."""

    for_texts: Candidates
    for_photos: Candidates
    photos: torch.Tensor

    @classmethod
    def of_scores(cls, scores: torch.Tensor, photos: torch.Tensor | None = None) -> Self:
        """From texts × photos. `photos` gives the columns' indices, if these are only some of them."""
        photos = torch.arange(scores.shape[1]) if photos is None else photos
        for_photos = Candidates.best_of(scores.T.contiguous(), torch.arange(len(scores)))
        return cls(Candidates.best_of(scores, photos), for_photos, photos)

    @classmethod
    def of_vectors(cls, texts: torch.Tensor, photos: torch.Tensor) -> Self:
        blocks = torch.arange(len(photos)).split(max(BLOCK_SCORES // len(texts), DEPTH))
        return cls.joined(cls.of_scores(similarities(texts, photos[block]), block) for block in blocks)

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        """From the shortlists of the same texts over different photos."""

        def join(first: Self, second: Self) -> Self:
            for_photos = Candidates(*map(torch.cat, zip(first.for_photos, second.for_photos, strict=True)))
            return cls(first.for_texts.merged(second.for_texts), for_photos, torch.cat([first.photos, second.photos]))

        return reduce(join, parts)

    def pairs(self) -> torch.Tensor:
        """N,2: the text and the photo of every candidate, first those for texts and then those for photos."""
        texts = torch.arange(len(self.for_texts.places))
        sides = ((texts[:, None], self.for_texts.places), (self.for_photos.places, self.photos[:, None]))
        return torch.cat([torch.stack(torch.broadcast_tensors(*side), 2).view(-1, 2) for side in sides])

    def with_scores(self, scores: torch.Tensor) -> Self:
        """The same candidates, with another score for each of `pairs()`."""
        sides = (self.for_texts.places, self.for_photos.places)
        parts = scores.split([places.numel() for places in sides])
        for_texts, for_photos = (Candidates(p, part.view_as(p)) for p, part in zip(sides, parts, strict=True))
        return type(self)(for_texts, for_photos, self.photos)

    def reranked(self, joint: Self, reranking: Reranking) -> Self:
        """`joint` has the joint model's scores of the same candidates."""
        sides = ((self.for_texts, joint.for_texts), (self.for_photos, joint.for_photos))
        return self.with_scores(torch.cat([reranking(own.scores, its.scores).flatten() for own, its in sides]))

    def finds(self, photo_of_text: np.ndarray) -> dict[str, np.ndarray]:
        """For each text, whether its photo is in its top k (`image_r*`), and its photo has one of its texts in its own.

        The second counts once for each photo, at its first text, and is NaN at the others.
        """
        photos, first_texts = np.unique(photo_of_text, return_index=True)
        finds_photo = self.for_texts.best_first() == photo_of_text[:, None]
        order = self.photos.numpy().argsort()
        rows = order[self.photos.numpy().searchsorted(photos, sorter=order)]
        finds_text = photo_of_text[self.for_photos.best_first()[rows]] == photos[:, None]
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
    return Shortlists.of_scores(torch.as_tensor(scores)).recalls(photo_of_text)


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


def score_jointly(
    model: Network, collator: Collator, examples: Examples, lists: Shortlists, tokens: int = EVALUATION_TOKENS
) -> Shortlists:
    """The same candidates with the joint model's scores."""
    pairs, places = lists.pairs().unique(dim=0, return_inverse=True)  # the two directions share many
    rows, photos = pairs.numpy().T
    return lists.with_scores(score_pairs(model, collator, examples, rows, photos, tokens)[places])


def match_logits(
    model: Network, collator: Collator, examples: Examples, tokens: int = EVALUATION_TOKENS
) -> torch.Tensor:
    """Each text against its own photo, scored as search would, and scaled for a softmax among one photo's texts."""
    rows, photos, reranking = np.arange(len(examples)), examples.photos[:, 0], Reranking.of(model.config)

    def joint() -> torch.Tensor:
        return score_pairs(model, collator, examples, rows, photos, tokens)

    if reranking.replaces or not shortlist_of(model).is_fitted:
        return joint()
    scores = (embed_texts(model, collator, examples) * embed_photos(model, collator, examples)[photos]).sum(1)
    return (reranking(scores, joint()) if reranking.weight else scores) / CONTRASTIVE_TEMPERATURE
