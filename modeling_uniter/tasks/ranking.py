"""The one ranking, for searches and their evaluation. It needs only NumPy, so that a search starts without PyTorch.

A hit's score is the model's own for that text and photo, whatever else is asked or found. Scoring every photo would
take too long, so it goes in three steps: an estimate for all, from what an index keeps of each; for a pool of the best,
the most that the model could give; and the whole model where that could make a hit.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

Arrays = Mapping[str, np.ndarray]
Scores = Callable[[np.ndarray], np.ndarray]  # of candidates, by their places
Photos = Callable[[np.ndarray], Arrays]  # the model's inputs for candidates, by their places
Steps = Callable[[str, Arrays], Arrays]  # the model's `read`, `bound` and `score`, in PyTorch or as graphs

# A pool does not depend on the number of hits, up to so many. So the first ten of a hundred are the ten.
STEADY_HITS, POOL = 128, 256
ALL_UP_TO = 1000  # photos are all in the pool
BOUNDED_AT_ONCE, SCORED_AT_ONCE = 64, 8

# What an index keeps of each of a photo's likeliest classes, after the class itself. This is part of its format.
KEPT_CLASSES, COUNTS = 12, 12
AMOUNTS, SPOTS, EXTENT = slice(1, 13), slice(13, 18), slice(18, 22)  # left, right, middle, top, bottom; x1, y1, x2, y2
OF_EACH_THING = ("is_thing", "tokens", "names", "exact", "vectors", "counts", "across", "upright", "relation", "other")
# A thing with no class, by the whole photo's cosine with its name: where the odds are even, and their slope.
EVEN_COSINE, COSINE_SLOPE = 0.07, 60.0
SOME = np.array([0, *0.5 ** np.arange(1, COUNTS)], np.float32)  # how many there are of it, if any
LEAST = 1e-3


class Ranked(NamedTuple):
    """Best first."""

    places: np.ndarray
    scores: np.ndarray


def pool_size(photos: int, count: int | None) -> int:
    """For `count` hits, or with None for all that pass."""
    if count is None or photos <= ALL_UP_TO:
        return photos
    return min(photos, POOL * max(count, STEADY_HITS) // STEADY_HITS)


def highest(values: np.ndarray, count: int) -> np.ndarray:
    """Their places, the highest first. Ties go to the lower place, so equal scores give no perfect result."""
    near = np.flatnonzero(values >= (np.partition(values, -count)[-count] if count < len(values) else -np.inf))
    return near[np.argsort(-values[near], kind="stable")[:count]]


def ranked(bounds: np.ndarray, score: Scores | None, count: int | None, least: float = -np.inf) -> Ranked:
    """The `count` best that reach `least`. No score is above its bound, and without `score` each is its bound."""
    hopeful = np.flatnonzero(bounds >= least)
    order = hopeful[highest(bounds[hopeful], len(hopeful))]
    scores = bounds[order].copy()
    for start in _progress(len(order), SCORED_AT_ONCE) if score else ():
        if count and start >= count and bounds[order[start]] <= np.partition(scores[:start], -count)[-count]:
            order, scores = order[:start], scores[:start]
            break
        scores[start : start + SCORED_AT_ONCE] = score(order[start : start + SCORED_AT_ONCE])  # type: ignore[misc]
    best = np.lexsort((order, -scores))[:count]
    best = best[scores[best] >= least]
    return Ranked(order[best], scores[best])


def _progress(total: int, step: int) -> Iterator[int]:
    with tqdm(total=total, desc="Scoring", unit="photo", leave=False, delay=2) as progress:
        for start in range(0, total, step):
            yield start
            progress.update(step)


def log_odds(probability: float) -> float:
    with np.errstate(divide="ignore"):
        return float(np.log(probability) - np.log(1 - probability))


def sigmoid(odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -odds))


class Things:
    """What is kept of N photos' classes: N,KEPT_CLASSES,EXTENT.stop."""

    def __init__(self, kept: list[np.ndarray]) -> None:
        self._kept = [part.reshape(len(part), KEPT_CLASSES, -1) for part in kept]
        self._classes = [part[:, :, 0].astype(np.int16) for part in self._kept]
        self.of = lru_cache(8)(self._of)

    def _of(self, classes: tuple[int, ...]) -> np.ndarray:
        """N,EXTENT.stop: each photo's likeliest of these classes, or the facts of a thing that is hardly there."""
        parts = []
        for kept, own in zip(self._kept, self._classes, strict=True):
            facts = np.zeros((len(kept), kept.shape[2]), np.float32)
            facts[:, AMOUNTS], facts[:, SPOTS] = LEAST * SOME, 0.3
            facts[:, AMOUNTS.start] = 1 - LEAST
            is_named = np.isin(own, classes, kind="table")
            rows = np.flatnonzero(is_named.any(1))
            facts[rows] = kept[rows, is_named[rows].argmax(1)]
            parts.append(facts)
        return np.asfortranarray(np.concatenate(parts))


class Query:
    """One sentence, read by a descendant of the starter."""

    def __init__(self, steps: Steps, input_ids: np.ndarray, vector: np.ndarray) -> None:
        self._steps, self.vector = steps, vector
        read = dict(steps("read", {"input_ids": input_ids[None], "text_features": vector[None]}))
        slots = max(int(read["is_thing"].sum()), 2)  # the others are empty
        read |= {name: read[name][:, :slots] for name in OF_EACH_THING}
        self._read = read | {"other": read["other"][:, :, :slots]}
        self.claims = {name: values[0] for name, values in self._read.items()}

    def bounds(self, photos: Photos, sizes: np.ndarray) -> np.ndarray:
        """The most that each candidate can score. `sizes` are their numbers of regions, which are padded together."""
        order, bounds = np.argsort(sizes, kind="stable"), np.empty(len(sizes), np.float32)
        for start in _progress(len(order), BOUNDED_AT_ONCE):
            block = order[start : start + BOUNDED_AT_ONCE]
            bounds[block] = self._steps("bound", {**self._read, **photos(block)})["bound"]
        return bounds

    def best(self, photos: Photos, bounds: np.ndarray, count: int | None, least: float = -np.inf) -> Ranked:
        def score(places: np.ndarray) -> np.ndarray:
            return self._steps("score", {**self._read, **photos(places)})["score"]

        return ranked(bounds, score if self.claims["reach"].any() else None, count, least)

    def members(self, photos: Arrays) -> np.ndarray:
        """B,M,K: the probability that each detected box is each of the things that the sentence asks for."""
        return self._steps("bound", {**self._read, **photos})["members"]

    def estimates(self, cosines: Callable[[np.ndarray], np.ndarray], things: Things | None) -> np.ndarray:
        """Of every photo's score, as `Truth` gives it. `cosines` takes Q,D vectors to Q,N, with the whole photos."""
        claims = self.claims
        slots = np.flatnonzero(claims["is_thing"]).tolist()
        by_look = [slot for slot in slots if claims["exact"][slot] < 0.5 or things is None]
        linear, *looks = cosines(np.concatenate([claims["linear"][None], claims["vectors"][by_look]]))
        facts = {
            slot: things.of(names)
            for slot in slots
            if things and (names := tuple(np.flatnonzero(claims["names"][slot])))
        }
        there, rest = np.ones_like(linear), np.ones_like(linear)
        for slot in slots:
            allowed, own = claims["counts"][slot], facts.get(slot)
            presence = 1.0 if own is None else np.maximum(1 - own[:, AMOUNTS.start], LEAST)
            holds = allowed[1:] @ SOME[1:] if own is None else own[:, AMOUNTS][:, 1:] @ allowed[1:] / presence
            if slot in by_look:
                presence = presence * sigmoid(
                    COSINE_SLOPE * (looks[by_look.index(slot)] - EVEN_COSINE / (1 + (own is not None)))
                )
            if own is not None:
                placed = self._placed(slot, own, facts)
                holds = holds * placed if allowed[0] < 0.5 else holds + (1 - placed)
            if allowed[0] < 0.5:
                there *= presence
            else:
                holds = 1 - presence * (1 - holds)
            rest *= np.clip(holds, LEAST + 0.2 * claims["says_more"][0] * (allowed[0] < 0.5), 1)
        there = np.clip(there, LEAST**2, 0.9975)
        for_odds, for_log = claims["presence_weights"]
        odds = linear + claims["offset"] + for_odds * np.log(there / (1 - there)) + for_log * np.log(there)
        return np.log(rest) - np.log(np.exp(np.minimum(-odds, 60)) + 1 - rest + 1e-12)

    def _placed(self, slot: int, own: np.ndarray, facts: Mapping[int, np.ndarray]) -> np.ndarray | float:
        across, upright, relation = (self.claims[name][slot] for name in ("across", "upright", "relation"))
        placed = (across[0] + own[:, SPOTS][:, :3] @ across[1:] if across[0] < 1 else 1.0) * (
            upright[0] + own[:, SPOTS][:, 3:] @ upright[1:] if upright[0] < 1 else 1.0
        )
        if relation[0] < 0.5 and (other := facts.get(int(self.claims["other"][slot].argmax()))) is not None:
            (left, top, right, bottom), (its_left, its_top, its_right, its_bottom) = (
                own[:, EXTENT].T,
                other[:, EXTENT].T,
            )
            amounts = (one[:, AMOUNTS] @ np.arange(COUNTS, dtype=np.float32) for one in (own, other))
            leads = [
                its_left - right,
                left - its_right,
                its_top - bottom,
                top - its_bottom,
                (next(amounts) - next(amounts)) / 8,
            ]
            if (kind := int(relation.argmax()) - 1) < len(leads):
                placed = placed * (0.1 + 0.9 * sigmoid(15 * leads[kind]))
        return placed
