"""The one ranking, for searches and their evaluation. It needs only NumPy, so that a search starts without PyTorch.

A hit's score is the model's own for that text and photo, whatever else is asked or found. Scoring every photo would
take too long, so it goes in three steps: an estimate for all, from what an index keeps of each; for a pool of the best,
the most that the model could give; and the whole model where that could make a hit.
"""

import heapq
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from ..processing.graphs import Graph, cached_graph, usable_cores
from ..runtime.errors import UserError
from ..runtime.files import digest, file_digest

Arrays = Mapping[str, np.ndarray]
Scores = Callable[[np.ndarray], np.ndarray]  # of candidates, by their places
Estimate = Callable[[], np.ndarray]  # of every candidate's score
Photos = Callable[[np.ndarray], Arrays]  # the model's inputs for candidates, by their places
Steps = Callable[[str, Arrays], Arrays]  # the model's `read`, `bound` and `score`, in PyTorch or as graphs

# The first pool gives the first hits, and each later one doubles both. So no hit depends on how many are asked for.
POOL, STEADY_HITS = 256, 128
# Where two of a pool's leaders came late by their estimates, more lie beyond it. It then doubles before the first hit.
LEADERS, LATE_LEADERS, DEEPEST_POOL = 10, 2, 8192
ALL_UP_TO = 1000  # photos are all in the first pool
BOUNDED_AT_ONCE, SCORED_AT_ONCE = 64, 4
MOST_THREADS = 4
MOST_PADDED = 1.5  # the ratio between the numbers of regions in one block
PROGRESS: dict[str, Any] = {"unit": " photos", "leave": False, "delay": 2}

# What an index keeps of each of a photo's likeliest classes, after the class itself. This is part of its format.
KEPT_CLASSES, COUNTS = 12, 12
AMOUNTS, SPOTS, EXTENT = slice(1, 13), slice(13, 18), slice(18, 22)  # left, right, middle, top, bottom; x1, y1, x2, y2
OF_EACH_THING = ("is_thing", "tokens", "names", "exact", "vectors", "counts", "across", "upright", "relation", "other")
# A thing with no class, by the whole photo's cosine with its name: where the odds are even, and their slope.
EVEN_COSINE, COSINE_SLOPE = 0.07, 60.0
SOME = np.array([0, *0.5 ** np.arange(1, COUNTS)], np.float32)  # how many there are of it, if any
LEAST = 1e-3
HARDLY_THERE = [0, 1 - LEAST, *LEAST * SOME[1:], *[0.3] * 5, *[0] * 4]  # what stands for a class that is not kept
# By how much a relation holds is one sum of the thing's facts less one of the other's: left, right, top, bottom, more.
LEADS: dict[int, tuple[slice, ArrayLike, ArrayLike]] = {
    1: (EXTENT, [0, 0, -1, 0], [-1, 0, 0, 0]),
    2: (EXTENT, [1, 0, 0, 0], [0, 0, 1, 0]),
    3: (EXTENT, [0, 0, 0, -1], [0, -1, 0, 0]),
    4: (EXTENT, [0, 1, 0, 0], [0, 0, 0, 1]),
    5: (AMOUNTS, np.arange(COUNTS) / 8, np.arange(COUNTS) / 8),
}


class Ranked(NamedTuple):
    place: int
    score: float
    match: float


def highest(values: np.ndarray, count: int) -> np.ndarray:
    """Their places, the highest first. Ties go to the lower place, so equal scores give no perfect result."""
    near = np.flatnonzero(values >= (np.partition(values, -count)[-count] if count < len(values) else -np.inf))
    return near[np.argsort(-values[near], kind="stable")[:count]]


def descending(values: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """The same in parts, each of which doubles the places so far. Most are never sorted."""
    done = 0
    while done < len(values):
        yield highest(values, count)[done:]
        done, count = count, 2 * count


class Ranking(Iterator[Ranked]):
    """Candidates come out best first. One is scored, as log-odds, only once its bound leads.

    Args:
        score: None where the bounds are the scores.
        least: The lowest match that comes out.
        likeness: For each candidate, a cosine. It then orders those that likely fit, and they come before the others.
    """

    def __init__(self, score: Scores | None, least: float = 0.0, likeness: np.ndarray | None = None) -> None:
        self._score, self._least, self._likeness = score, least, likeness
        self.waiting: list[tuple[float, int, float, bool]] = []

    def add(self, places: np.ndarray, odds: np.ndarray, are_scores: bool = False) -> None:
        if np.isnan(odds).any():
            raise UserError("Some retrieval scores are NaN: the model has diverged.")
        merits = odds if self._likeness is None else np.where(odds >= 0, self._likeness[places], odds - 1)
        for cost, place, match in zip((-merits).tolist(), places.tolist(), sigmoid(odds).tolist(), strict=True):
            if match >= self._least:
                heapq.heappush(self.waiting, (cost, place, match, are_scores or not self._score))

    def __next__(self) -> Ranked:
        while self._score and self.waiting and not self.waiting[0][3]:
            places: list[int] = []
            while self.waiting and not self.waiting[0][3] and len(places) < SCORED_AT_ONCE:
                places.append(heapq.heappop(self.waiting)[1])
            self.add(np.array(places), self._score(np.array(places)), are_scores=True)
        if not self.waiting:
            raise StopIteration
        cost, place, match, _ = heapq.heappop(self.waiting)
        return Ranked(place, -cost, match)


def sigmoid(odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-odds, 60)))


@cache
def code_digest() -> str:
    """Of all that a step's graph is made from."""
    files = [*Path(__file__).parents[1].glob("model/*.py"), Path(__file__).with_stem("ranking_steps")]
    return digest(list(map(file_digest, sorted(files))))


def graph_steps(identity: str, otherwise: Steps) -> Steps:
    """By the graphs that `ranking_steps.steps_of` has made. Each is opened when it is first needed."""
    alone = threading.Lock()

    @cache
    def opened(name: str) -> Graph | None:
        threads = (
            (lambda: 1) if name == "bound" else usable_cores
        )  # its operations are small, and blocks share the cores
        return cached_graph((f"{name} step", identity), threads=threads)

    def step(name: str, arrays: Arrays) -> Arrays:
        with alone:  # `otherwise` may load a model
            if (graph := opened(name)) is None:
                return otherwise(name, arrays)
        return graph.by_names(arrays)

    return step


def in_threads(work: Callable[[Any], np.ndarray], parts: Iterable[Any]) -> Iterator[np.ndarray]:
    """As `map`, for work that lets go of the interpreter's lock."""
    with ThreadPoolExecutor(min(usable_cores(), MOST_THREADS)) as pool:
        yield from pool.map(work, parts)


class Facts(NamedTuple):
    """Of one thing in N photos. Most lack it, and share the table's first row."""

    table: np.ndarray
    rows: np.ndarray

    def sum(self, part: slice, weights: ArrayLike) -> np.ndarray:
        return (self.table[:, part] @ np.asarray(weights, np.float32))[self.rows]


class Things:
    """What is kept of N photos' classes, in parts of N,KEPT_CLASSES×EXTENT.stop."""

    def __init__(self, kept: list[np.ndarray]) -> None:
        self._kept = [part.reshape(-1, EXTENT.stop) for part in kept]
        self._classes = [part[:, 0].astype(np.int16) for part in self._kept]
        self.of = lru_cache(16)(self._of)

    def _of(self, classes: tuple[int, ...]) -> Facts:
        """Each photo's likeliest of these classes."""
        are_named = [np.isin(own, classes, kind="sort") for own in self._classes]
        named = (kept[np.flatnonzero(its)] for kept, its in zip(self._kept, are_named, strict=True))
        photos = np.flatnonzero(np.concatenate(are_named)) // KEPT_CLASSES
        firsts = np.flatnonzero(np.diff(photos, prepend=-1))
        rows = np.zeros(sum(map(len, are_named)) // KEPT_CLASSES, np.intp)
        rows[photos[firsts]] = firsts + 1
        table = np.concatenate([[HARDLY_THERE], *named], dtype=np.float32)
        table[:, AMOUNTS] /= table[:, AMOUNTS] @ np.ones((COUNTS, 1), np.float32)  # half precision is coarse near 1
        return Facts(table, rows)


class Query:
    """One sentence, read by a descendant of the starter."""

    def __init__(self, steps: Steps, input_ids: np.ndarray, vector: np.ndarray) -> None:
        self._steps, self.vector = steps, vector
        read = dict(steps("read", {"input_ids": input_ids[None], "sentence": vector[None]}))
        slots = max(int(read["is_thing"].sum()), 2)  # the others are empty
        read |= {name: read[name][:, :slots] for name in OF_EACH_THING}
        self._read = read | {"other": read["other"][:, :, :slots]}
        self.claims = {name: values[0] for name, values in self._read.items()}

    def run(self, step: str, photos: Arrays) -> Arrays:
        """`bound` also gives B,M,K `members`: the probability that each detected box is each wanted thing."""
        if not (classes := photos["region_classes"]).shape[2]:
            shape = *classes.shape[:2], self.claims["names"].shape[1] + 1
            photos = {**photos, "region_classes": np.zeros(shape, np.half)}
        return self._steps(step, {**self._read, **photos})

    def bounds(self, photos: Photos, places: np.ndarray, sizes: np.ndarray, each: Callable = map) -> np.ndarray:
        """The most that these candidates can score. `sizes` are the numbers of regions, so that little is padded."""
        order, bounds = np.argsort(sizes[places], kind="stable"), np.empty(len(places), np.float32)
        alike = np.split(order, np.flatnonzero(np.diff(np.log(sizes[places[order]]) // np.log(MOST_PADDED))) + 1)
        blocks = [block for own in alike for block in np.array_split(own, -(-len(own) // BOUNDED_AT_ONCE))]
        found = each(lambda block: self.run("bound", photos(places[block]))["bound"], blocks)
        with tqdm(total=len(places), desc="Looking at", **PROGRESS) as progress:
            for block, its in zip(blocks, found, strict=True):
                bounds[block] = its
                progress.update(len(block))
        return bounds

    def hits(
        self,
        photos: Photos,
        sizes: np.ndarray,
        estimate: Estimate | None,
        least: float = 0.0,
        likeness: np.ndarray | None = None,
        bounds: Scores | None = None,
    ) -> Iterator[Ranked]:
        """Of all the candidates, best first. `bounds` replaces that method. The rest is as for it and `Ranking`."""

        def score(places: np.ndarray) -> np.ndarray:
            return self.run("score", photos(places))["score"]

        ranking, seen, given = Ranking(score if self.claims["reach"].any() else None, least, likeness), 0, 0
        pools = descending(estimate(), POOL) if estimate and len(sizes) > ALL_UP_TO else [np.arange(len(sizes))]
        for turn, pool in enumerate(pools):
            waited, seen = len(ranking.waiting), seen + len(pool)
            ranking.add(pool, bounds(pool) if bounds else self.bounds(photos, pool, sizes, in_threads))
            if len(ranking.waiting) == waited or seen == len(sizes):  # later pools are no likelier to pass
                break
            leaders = [place for _, place, *_ in heapq.nsmallest(LEADERS, ranking.waiting)]
            if given or seen >= DEEPEST_POOL or np.isin(leaders, pool[-seen // 2 :]).sum() < LATE_LEADERS:
                for hit in islice(ranking, (STEADY_HITS << turn) - given):
                    given += 1
                    yield hit
        yield from tqdm(ranking, "Scoring", len(ranking.waiting), **PROGRESS)

    def estimates(self, cosines: Callable[[np.ndarray], np.ndarray], things: Things | None) -> np.ndarray:
        """Of every photo's score, as `Truth` gives it. `cosines` takes Q,D vectors to Q,N, with the whole photos."""
        claims = self.claims
        slots = np.flatnonzero(claims["is_thing"]).tolist()
        by_look = [slot for slot in slots if claims["exact"][slot] < 0.5 or things is None]
        linear, *looks = cosines(np.concatenate([claims["direction"][None], claims["vectors"][by_look]]))
        facts = {
            slot: things.of(names)
            for slot in slots
            if things and (names := tuple(np.flatnonzero(claims["names"][slot])))
        }
        there, rest = np.ones_like(linear), np.ones_like(linear)
        for slot in slots:
            allowed, own = claims["counts"][slot], facts.get(slot)
            presence = 1.0 if own is None else np.maximum(own.sum(AMOUNTS, SOME > 0), LEAST)
            holds = allowed[1:] @ SOME[1:] if own is None else own.sum(AMOUNTS, [0, *allowed[1:]]) / presence
            if slot in by_look:
                presence = presence * sigmoid(
                    COSINE_SLOPE * (looks[by_look.index(slot)] - EVEN_COSINE / (1 + (own is not None)))
                )
            if own is not None:
                placed = self._placed(slot, own, facts)
                if slot in by_look and allowed[0] < 0.5:  # "a woman" may be any one of the people
                    placed = np.maximum(placed, own.sum(AMOUNTS, np.arange(COUNTS) > 1))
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

    def _placed(self, slot: int, own: Facts, facts: Mapping[int, Facts]) -> np.ndarray | float:
        across, upright, relation = (self.claims[name][slot] for name in ("across", "upright", "relation"))
        placed: np.ndarray | float = 1.0
        for anywhere, spots in ((across[0], [*across[1:], 0, 0]), (upright[0], [0, 0, 0, *upright[1:]])):
            placed = placed * (anywhere + own.sum(SPOTS, spots)) if anywhere < 1 else placed
        other, kind = facts.get(int(self.claims["other"][slot].argmax())), int(relation.argmax())
        if relation[0] < 0.5 and other is not None and kind in LEADS:
            part, weights, its_weights = LEADS[kind]
            placed = placed * (0.1 + 0.9 * sigmoid(15 * (own.sum(part, weights) - other.sum(part, its_weights))))
        return placed
