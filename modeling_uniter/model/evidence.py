"""What follows from words naming regions: how many there are, where, and how each stands to its rivals.

These are sums and differences of boxes, with no weights. What they mean for a sentence is left to the Transformer.
Their order and scales are part of the checkpoint format.
"""

from typing import NamedTuple

import torch
from torch.nn import functional

SURE_ODDS = (0.5, 1.5, 3.0, 4.5)  # the detector's log-odds at which a box counts as a half
COUNTS = 9
THING_SIZE = len(SURE_ODDS) + 2 * COUNTS + 13
OFFSET_SIZE, RANK_SIZE = 10, 17
WORD_EVIDENCE = 3 * THING_SIZE + 3 * OFFSET_SIZE + 4
REGION_EVIDENCE = 2 * RANK_SIZE + OFFSET_SIZE + 18
TINY, WORST_FIT = 1e-4, -10.0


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


def prominence_of(places: torch.Tensor) -> torch.Tensor:
    """People speak of large things."""
    return (2 * (places[..., 4] + 1.2)).sigmoid()


def places_of(positions: torch.Tensor) -> torch.Tensor:
    centres = positions[..., :2] + positions[..., 2:4] - 1
    return torch.cat([centres, positions[..., 4:6], (positions[..., 6:].clamp(min=0) + TINY).log() / 2 + 1], 2)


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


def offsets(
    place: torch.Tensor, is_found: torch.Tensor | float, other: torch.Tensor, other_is_found: torch.Tensor
) -> torch.Tensor:
    gap = place - other
    clearance = gap[..., :2].abs() - place[..., 2:4] - other[..., 2:4]
    distance = gap[..., :2].abs().sum(2, keepdim=True)
    parts = [gap[..., :2], 2 * (6 * gap[..., :2]).tanh(), clearance, distance, gap[..., 4:], (4 * gap[..., 4:]).tanh()]
    return functional.pad(torch.cat(parts, 2), (0, 1), value=1) * is_found * other_is_found


def ranks(rivals: torch.Tensor, measures: torch.Tensor) -> torch.Tensor:
    """By each of four measures: how many rivals are ahead and behind, and the lead over their mean."""
    leads = measures[:, :, None] - measures[:, None]
    ahead = (rivals[..., None] * (-15 * leads).sigmoid()).sum(2)
    count = rivals.sum(2, keepdim=True)
    mean_lead = (rivals[..., None] * leads).sum(2) / (count + 0.1)
    behind = (count - ahead).clamp(min=0)
    return torch.cat(
        [ahead.log1p(), behind.log1p(), (-3 * ahead).exp() - (-3 * behind).exp(), 2 * mean_lead, count.log1p()], 2
    )
