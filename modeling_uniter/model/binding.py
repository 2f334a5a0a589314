"""The first starter's additions, which its stored descendants need: words are bound to the detector's classes.

The evidence is sums and differences of boxes, with no weights; what it means for a sentence is left to the Transformer.
Its order and scales, and the constants here, are part of the checkpoint format.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from transformers import initialization

from .additions import ENCODER, Addition, Pair, log_odds, without_autocast
from .configuration_uniter import MATCHING_TASKS, UniterConfig
from .packing import Embedded, PhotoInputs, TextInputs, tokens_of
from .shared_space import (
    COSINE_SCALE,
    EVEN_COSINE,
    OFFSET_SIZE,
    RANK_SIZE,
    REGION_SHARE,
    TINY,
    AnswerVectors,
    EvidenceInput,
    cosines,
    offsets,
    places_of,
    prominence_of,
    ranks,
    require_aligned_inputs,
    seen_classes,
    whole_photo,
)

SURE_ODDS = (0.5, 1.5, 3.0, 4.5)  # the detector's log-odds at which a box counts as a half
COUNTS = 9
THING_SIZE = len(SURE_ODDS) + 2 * COUNTS + 13
WORD_EVIDENCE = 3 * THING_SIZE + 3 * OFFSET_SIZE + 4
REGION_EVIDENCE = 2 * RANK_SIZE + OFFSET_SIZE + 18
WORST_FIT = -10.0
WINDOW = 5  # tokens; a name may be split into several, or be two words
NAMING_SHARPNESS, NAMING_COSINE = 30.0, 0.65
USUAL_COSINE, COSINE_SPREAD = 0.08, 0.025
HUB_CENTRES, HUB_TEMPERATURE = 256, 0.02
TEXT_HUB_SHARE, PHOTO_HUB_SHARE = 0.2, 0.5
ANSWER_SCALE, QUESTION_SCALE, ANSWER_LOOKS = 50.0, 25.0, 3


class Scene(NamedTuple):
    """B,K each. A region that is padding or masked is not `seen`, and has no confidence."""

    seen: torch.Tensor
    places: torch.Tensor  # B,K,5: the centre from −1 to 1, the half sides, and the log of the area
    classes: torch.Tensor  # B,K,C without the background
    fit: torch.Tensor  # the dual encoder's cosine with the sentence, scaled to a spread of about 1
    whole_fit: torch.Tensor  # B,1: the same of the whole photo

    @property
    def confidence(self) -> torch.Tensor:
        return self.classes.sum(2)

    @property
    def prominence(self) -> torch.Tensor:
        return prominence_of(self.places)


def evidence(names: torch.Tensor, scene: Scene) -> tuple[torch.Tensor, torch.Tensor]:
    """For each word and each region. `names` is B,T,C: how surely each word names each class, and 0 at padding."""
    named, strength = names @ scene.classes.mT, names.amax(2)
    weights = _shares(named**4 * scene.prominence[:, None])
    place, found = weights @ scene.places, named.amax(2, keepdim=True)
    thing = torch.cat([_counts(named), _extent(named, scene), place, found, strength[..., None]], 2)
    thing = torch.cat([thing, weights @ (scene.fit - scene.whole_fit)[..., None], named.sum(2, keepdim=True) / 8], 2)
    before, after = _nearest_other_names(names, strength)
    own = torch.cat([place, found, strength[..., None]], 2)
    earlier, later = before @ own, after @ own
    between = [_word_offsets(*pair) for pair in ((earlier, later), (own, later), (own, earlier))]
    # Before any name, as in "left of the dog is a cat", a word relates the second thing to the first.
    between[0] = between[0] + (1 - earlier[..., 6:]) * (1 - own[..., 6:]) * _word_offsets(after @ later, later)
    best_fit = scene.fit.masked_fill(~scene.seen, WORST_FIT).amax(1, keepdim=True).clamp(min=WORST_FIT)
    whole = [scene.whole_fit, best_fit - scene.whole_fit, scene.confidence.sum(1, keepdim=True).log1p()]
    whole = [values[:, None].expand_as(found) for values in whole]
    words = torch.cat([thing, before @ thing, after @ thing, *between, *whole, strength[..., None] * (1 - found)], 2)

    first = _first(strength[:, None])
    second = first @ after
    landmark = (second @ place).expand_as(scene.places), second @ found
    roles = torch.cat([named.amax(1, keepdim=True), first @ named, second @ named], 1).mT
    return words, _region_evidence(scene, roles, offsets(scene.places, 1, *landmark), best_fit)


def _region_evidence(scene: Scene, roles: torch.Tensor, gaps: torch.Tensor, best_fit: torch.Tensor) -> torch.Tensor:
    others = 1 - torch.eye(scene.seen.shape[1], device=roles.device)
    alike = (scene.classes @ scene.classes.mT + roles[:, :, None, 1] * roles[:, None, :, 1]).clamp(max=1)
    rivals = [likeness * others * scene.prominence[:, None] for likeness in (alike, scene.confidence[:, None])]
    odds = scene.confidence.clamp(TINY, 1 - TINY).logit() / 3
    fits = [scene.fit, scene.fit - scene.whole_fit, scene.fit - best_fit]
    own = torch.stack([scene.confidence, odds.clamp(min=0), scene.classes.amax(2), scene.prominence, *fits], 2)
    off_centre = scene.places[..., :2].abs()
    parts = [own, scene.places, off_centre, off_centre.sum(2, keepdim=True), roles, gaps]
    measures = torch.cat([scene.places[..., :2], scene.places[..., 4:], scene.fit[..., None] / 2], 2)
    return torch.cat([*parts, *(ranks(weights, measures) for weights in rivals)], 2)


def _shares(weights: torch.Tensor) -> torch.Tensor:
    return weights / (weights.sum(-1, keepdim=True) + TINY)


def _counts(named: torch.Tensor) -> torch.Tensor:
    """At several thresholds, and for two of them as a bump at each whole number."""
    odds = named.clamp(TINY, 1 - TINY).logit()[..., None] - named.new_tensor(SURE_ODDS)
    counts = (3 * odds).sigmoid().sum(2)
    distances = counts[..., 1:3, None].clamp(max=COUNTS - 1) - torch.arange(COUNTS, device=named.device)
    return torch.cat([counts.log1p(), 2 * (-2 * distances.square()).exp().flatten(2)], 2)


def _extent(named: torch.Tensor, scene: Scene) -> torch.Tensor:
    """How far right, down, left and up the named regions' centres reach."""
    centres = torch.cat([scene.places[..., :2], -scene.places[..., :2]], 2)
    return ((centres[:, None] + 1) * (20 * (named[..., None] - 0.7)).sigmoid()).amax(2)


def _first(strength: torch.Tensor) -> torch.Tensor:
    """Along the last axis, the chance that each is the first that holds."""
    misses = (1 - strength).clamp(min=TINY).log()
    return strength * (misses.cumsum(2) - misses).exp()


def _nearest_other_names(names: torch.Tensor, strength: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """B,T,T twice: for each word, the nearest word before it that names another thing, and the nearest after it."""
    other = (strength[:, None] - (names @ names.mT).clamp(max=1)).clamp(min=0)
    steps = torch.arange(names.shape[1], device=names.device)
    before = _first((other * (steps[:, None] > steps)).flip(2)).flip(2)
    return before, _first(other * (steps[:, None] < steps))


def _word_offsets(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Each has a place, whether it is found, and whether it is named. One that the detector missed is in the middle."""
    found = offsets(one[..., :5], one[..., 5:6], other[..., :5], other[..., 5:6])
    is_guessed = (one[..., 6:] * other[..., 6:] - found[..., -1:]).clamp(min=0)
    guessed = offsets(one[..., :5], is_guessed, other[..., :5], torch.ones_like(is_guessed))
    return found + functional.pad(guessed[..., :4], (0, OFFSET_SIZE - 4)) / 2


class FirstAddition(Addition):
    entry = "aligned"

    @classmethod
    def suits(cls, config: UniterConfig, tasks: Collection[str]) -> bool:
        return super().suits(config, tasks) and not config.is_grounded


class Binding(FirstAddition):
    name, tasks, is_frozen = "binding", (ENCODER,), False

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size, classes = config.hidden_size, len(config.entries["aligned"]["classes"]) - 1
        self.context = nn.Sequential(nn.Linear(WINDOW * size, size // 2), nn.GELU(), nn.Linear(size // 2, size))
        self.classes = nn.Parameter(torch.zeros(classes, size))  # each class's name, as `meanings` gives it
        self.class_input = nn.Linear(size, size)
        self.word_input = EvidenceInput(WORD_EVIDENCE, size)
        self.region_input = EvidenceInput(REGION_EVIDENCE, size)

    def initialise(self) -> None:
        initialization.normal_(self.classes)

    def meanings(self, word_vectors: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """B,T,H of unit length, from the word table's vectors."""
        words = functional.layer_norm(word_vectors, word_vectors.shape[2:]) * real[..., None]
        padded = functional.pad(words, (0, 0, WINDOW // 2, WINDOW // 2))
        windows = [tokens_of(padded[:, start : start + words.shape[1]], real) for start in range(WINDOW)]
        context = Embedded(self.context(torch.cat(windows, -1)), real).slots()
        return functional.normalize((words + context).float(), dim=2)

    def names(self, word_vectors: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """B,T,C: how surely each word names each class."""
        meanings = self.meanings(word_vectors, real)
        with without_autocast(meanings):
            likeness = meanings @ functional.normalize(self.classes.float()).T
        return (NAMING_SHARPNESS * (likeness - NAMING_COSINE)).sigmoid() * real[..., None]

    def scene(self, text: TextInputs, photo: PhotoInputs) -> Scene:
        """Without `region_classes` nothing is named, and with no or zero `text_features` all fits alike."""
        assert photo.region_positions is not None
        seen, classes = seen_classes(photo, len(self.classes))
        fit, whole_fit = classes[..., 0] * 0, classes[:, :1, 0] * 0
        if text.text_features is not None:
            is_given = text.text_features.abs().sum(1, keepdim=True) > 0
            fit, whole_fit = (is_given * (cosine - USUAL_COSINE) / COSINE_SPREAD for cosine in cosines(text, photo))
        return Scene(seen, places_of(photo.region_positions.float()), classes, fit * seen, whole_fit * seen[:, :1])

    def join(self, pair: Pair, model: nn.Module) -> Pair:
        text, words, regions = pair.text, pair.words, pair.regions
        if words is None or regions is None:
            return pair
        if self.is_fed:
            require_aligned_inputs(text, pair.photo)
        assert words.word_vectors is not None
        names = self.names(words.word_vectors, words.real)
        with without_autocast(names):
            scene = self.scene(text, pair.photo)
            of_words, of_regions = evidence(names, scene)
            named = scene.classes @ functional.normalize(self.classes.float()) * self.classes.shape[1] ** 0.5
        regions = regions.plus(self.region_input(of_regions, regions, words) + self.class_input(regions.packed(named)))
        return pair._replace(words=words.plus(self.word_input(of_words, words, words)), regions=regions)


def _has_both(pair: Pair) -> bool:
    return pair.text.text_features is not None and pair.photo.region_features is not None


class Hubness(nn.Module):
    """How close a vector is to the crowd of the other kind, which is summed up in a few centres.

    The bias gives it a floor, so that nothing changes among texts and photos that are unlike those of training.
    """

    def __init__(self, size: int, share: float) -> None:
        super().__init__()
        self.centres, self.share = nn.Linear(size, HUB_CENTRES), share

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        closeness = self.centres(vectors.to(self.centres.weight.dtype)) / HUB_TEMPERATURE
        return self.share * HUB_TEMPERATURE * functional.pad(closeness, (0, 1)).logsumexp(1, keepdim=True)


class MatchScore(FirstAddition):
    """The cosine with the whole photo and the best region. A hub, which would top many queries, gets less."""

    name, tasks = "match_score", MATCHING_TASKS

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.text_hubness = Hubness(config.region_feature_size, TEXT_HUB_SHARE)
        self.photo_hubness = Hubness(config.region_feature_size, PHOTO_HUB_SHARE)

    def forward(self, text: TextInputs, photo: PhotoInputs) -> torch.Tensor:
        """B,1."""
        assert text.text_features is not None
        with without_autocast(text.text_features):
            parts, whole = cosines(text, photo)
            cosine = whole.lerp(parts.masked_fill(~photo.real(), -1).amax(1, keepdim=True), REGION_SHARE)
            hubness = self.text_hubness(text.text_features) + self.photo_hubness(whole_photo(photo))
        return COSINE_SCALE * (cosine - hubness - EVEN_COSINE)

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if not _has_both(pair):
            return logits
        # Search reads only ITM's logit for a match, so the other is held at 0.
        return functional.pad(logits[:, -1:] + self(pair.text, pair.photo).to(logits.dtype), (logits.shape[1] - 1, 0))


class PointingScore(FirstAddition):
    name, tasks = "pointing_score", ("referring",)

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.weight = nn.Parameter(torch.ones(()))

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if not _has_both(pair):
            return logits
        return logits + (self.weight * COSINE_SCALE * cosines(pair.text, pair.photo)[0][:, None]).to(logits.dtype)


class AnswerScore(FirstAddition):
    """Each answer's vector against the whole photo, the regions that fit the question best, and the question.

    The question decides how much each counts, and what kind of answer it wants. So answers share what is learnt.
    """

    name, tasks = "answer_score", ("vqa",)

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size = config.region_feature_size
        self.centres = nn.Parameter(torch.zeros(ANSWER_LOOKS + 1, size))  # the last is of the answers
        self.hidden = nn.Linear(size + ANSWER_LOOKS - 1, size)
        self.gates, self.wanted = nn.Linear(size, ANSWER_LOOKS), nn.Linear(size, size)

    @staticmethod
    def looks(text: TextInputs, photo: PhotoInputs) -> torch.Tensor:
        """B,ANSWER_LOOKS,D."""
        assert photo.region_features is not None and text.text_features is not None
        weights = (2 * COSINE_SCALE * cosines(text, photo)[0]).masked_fill(~photo.real(), -1e4).softmax(1)
        fitting = (weights[..., None] * functional.normalize(photo.region_features.float(), dim=2)).sum(1)
        return torch.stack([whole_photo(photo), functional.normalize(fitting), text.text_features.float()], 1)

    def forward(self, looks: torch.Tensor, answers: AnswerVectors) -> torch.Tensor:
        """Logits for a softmax."""
        looks = looks.to(self.centres.dtype) - self.centres[:-1]
        question = QUESTION_SCALE * looks[:, -1]
        fits = 2 * (looks[:, :-1] * question[:, None]).sum(2)
        hidden = functional.gelu(self.hidden(torch.cat([question, fits], 1)))
        wanted = self.wanted(hidden) + ANSWER_SCALE * (looks * self.gates(hidden)[..., None]).sum(1)
        return wanted @ (answers.vectors - self.centres[-1]).T + answers.priors

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if not _has_both(pair):
            return logits
        with without_autocast(logits):
            own = self(self.looks(pair.text, pair.photo), AnswerVectors.on(model))
        return logits + log_odds(own.float()).to(logits.dtype)
