"""An index's model in PyTorch. It embeds, and judges what `ranking.Query` does not: a photo's texts, and other models.

It is known by what it answers. Unlike a hash of the weights, that holds for its export too.
"""

import copy
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from tqdm.auto import tqdm

from ..checkpoints.starter import is_starter_name, located, versioned
from ..data.shards import Manifest
from ..data.store import RegionStore
from ..inference.auto_classes import UniterProcessor  # `uniter search` leaves the registering to this import
from ..inference.explanation import Words, typed_words, word_classes
from ..inference.opening import Model, on_device
from ..model.binding import MatchScore
from ..model.packing import WHOLE_AREA, PhotoInputs, TextInputs
from ..model.shared_space import COSINE_SCALE, EVEN_COSINE, cosines
from ..model.transport import word_region_alignment
from ..processing.extractor_base import Device, Extractor, Settings, require_same_extractor, same_extractor
from ..processing.regions import Regions, pad_regions
from ..runtime.errors import UserError
from ..runtime.files import places_to_try, weights_digest
from ..tasks.ranking import PROGRESS, STEADY_HITS, Arrays, Ranked, highest
from ..tasks.ranking_steps import has_steps, kept_things, steps_of
from ..tasks.recall import DEPTH, Reranking, embed_regions, in_order, joint_scores, shortlist_of
from ..tasks.running import Inputs, forward
from ..tasks.running import on_device as inputs_on_device
from .index_files import FITTED_MODEL, Found, Reader, found_box

Pairs = Callable[[np.ndarray], tuple[list[str], np.ndarray, list[Regions]]]  # texts, their vectors and photos
Answers = Mapping[str, list[float]]

PERCEIVING = r"grounding\.(perception|classes)\."
PROBE_TOLERANCE = 2e-3  # above what another processor or GPU changes
SURELY_NAMED, SURELY_SEEN = 0.5, 0.4
MOST_BOXES = 3  # where they are only the likeliest


class IndexModel:
    processor: UniterProcessor

    def __init__(self, model: Model, device: Device = None) -> None:
        self.network, self.processor = self.pair = on_device(model, "retrieval", device)
        self.name = str(model) if isinstance(model, str | os.PathLike) else "The model"
        self.config, self.shortlist = self.network.config, shortlist_of(self.network.eval())
        self.reranking = Reranking.of(self.config)
        self.has_steps = has_steps(self.network)
        self.answers = self._probe()

    def answers_like(self, stored: Answers) -> bool:
        """A model without a shortlist is like its copy with one."""
        return all(
            len(values) == len(stored.get(name, [])) and np.allclose(values, stored[name], 0, PROBE_TOLERANCE)
            for name, values in self.answers.items()
        )

    def go_on_with(self, stored: Settings | None) -> None:
        """An aligned model reads any regions in its backbone's space, so an index keeps its settings and commits."""
        if not (stored and self.processor.extractor and self.config.is_aligned):
            return
        own = {name: value for name, value in self.processor.extractor.items() if value is not None}
        settings = dict(stored) | (own if same_extractor(stored, own) else {})  # local weights may have moved
        if settings != own and all(own.get(name) in (None, settings.get(name)) for name in ("name", "backbone")):
            self.processor = copy.copy(self.processor)  # a server shares it with other indexes
            self.processor.extractor, self.pair = settings, (self.network, self.processor)
        require_same_extractor(self.processor.extractor, stored, self.name, "the index")

    def reader(self, note: Path | None) -> Reader:
        """For a descendant of the starter. With a `note`, graphs are made, and later searches do without this model."""
        steps, identity = steps_of(self.network, makes_graphs=note is not None)
        tokenizer, limit = self.processor.tokenizer.backend_tokenizer.to_str(), self.config.max_position_embeddings
        if identity and note and (is_starter_name(self.name) or os.path.isdir(self.name)):
            self.text_vector("a photo")  # makes the text tower's graph
            Reader.save(note, identity, tokenizer, limit, self.extractor().settings)
        return Reader(steps, tokenizer, limit, self.text_vector)

    def regions_of(self, photo: object) -> Regions:
        regions = photo if isinstance(photo, Regions) else self.extractor()(photo)
        self.processor(regions=regions)  # refuses another extractor's
        if regions.features.shape[1] != (width := self.config.region_feature_size):
            raise UserError(f"The index takes features of width {width}, and these have another.")
        return regions

    def extractor(self) -> Extractor:
        return self.processor.get_extractor(str(self.network.device))

    def text_vectors(self, texts: Sequence[str]) -> np.ndarray:
        def work(part: np.ndarray) -> torch.Tensor:
            return self.shortlist.text_vectors(self.inputs([texts[place] for place in part]))

        return self._finite(in_order(self.network, np.array([len(text) // 4 + 2 for text in texts]), work)).numpy()

    def kept_of(self, store: RegionStore, keys: list[str]) -> Arrays:
        """Each photo's `vector`, and for a descendant of the starter its `things`."""

        def embed(inputs: Inputs) -> torch.Tensor:
            things = [kept_things(self.network, PhotoInputs.of(inputs))] if self.has_steps else []
            return torch.cat([self.shortlist.photo_vectors(inputs).float(), *things], 1)

        def work(part: np.ndarray) -> torch.Tensor:
            return embed_regions(self.network, [store[keys[place]] for place in part], embed)

        kept = in_order(self.network, store.catalog["num_regions"].to_numpy()[list(map(store.row_of, keys))], work)
        width = self.config.region_feature_size if self.has_steps else kept.shape[1]
        vectors, things = np.split(self._finite(kept).numpy(), [width], 1)
        return {"vector": vectors} | ({"things": things} if self.has_steps else {})

    @cached_property
    def perception(self) -> str:
        """Changes whenever `things` would."""
        if not self.has_steps:
            return ""
        return weights_digest({k: v for k, v in self.network.state_dict().items() if re.search(PERCEIVING, k)})

    @torch.no_grad()
    def text_vector(self, text: str) -> np.ndarray:
        return self._finite(self.shortlist.text_vectors(self.inputs(text))[0]).float().numpy()

    @torch.no_grad()
    def photo_vector(self, photo: Regions) -> np.ndarray:
        return self._finite(embed_regions(self.network, [photo])[0]).float().numpy()

    def judged(
        self, similarities: np.ndarray, pairs: Pairs, count: int, least: float, rerank: bool
    ) -> Iterator[Ranked]:
        """Candidates, best first. Those with the `count` highest similarities are looked at, and more on demand."""
        if rerank and self.reranking.weight:
            count = max(count, STEADY_HITS if self.config.is_aligned else DEPTH)
        given = set[int]()
        while len(given) < len(similarities):
            pool = highest(similarities, count)
            hits = [hit for hit in self._judged(pool, similarities[pool], pairs, rerank) if hit.match >= least]
            yield from (hit for hit in hits if hit.place not in given)
            if len(hits) < len(pool):
                return
            given, count = set(pool.tolist()), 2 * count

    @torch.no_grad()
    def _judged(self, pool: np.ndarray, similarities: np.ndarray, pairs: Pairs, rerank: bool) -> Iterator[Ranked]:
        config, scores, joint, terms = self.config, torch.tensor(similarities), [], []
        for part in tqdm(np.array_split(pool, len(pool) // DEPTH + 1), "Scoring", **PROGRESS | {"unit": " batches"}):
            texts, vectors, photos = pairs(part)
            inputs = self.inputs(texts, photos, torch.from_numpy(vectors).float())  # spares the text tower
            joint.append(self._finite(joint_scores(self.network, inputs)))
            if config.is_aligned and not config.is_grounded:
                terms.append(self._first_odds(joint[-1], texts, inputs))
        joints = torch.cat(joint)
        if rerank and config.is_aligned:
            scores = joints if config.is_grounded else joints / COSINE_SCALE + EVEN_COSINE
        elif rerank and self.reranking.weight:
            scores[:DEPTH] = self.reranking(scores[:DEPTH], joints[:DEPTH])
        order = scores.argsort(descending=True, stable=True)
        odds = torch.cat(terms)[order].cummin(0).values if terms else joints[order]
        return map(Ranked, pool[order.numpy()].tolist(), scores[order].tolist(), odds.sigmoid().tolist())

    def _first_odds(self, joint: torch.Tensor, texts: list[str], inputs: Inputs) -> torch.Tensor:
        """The first starter's joint score is no probability. Its best region, and what its layers add, make one."""
        halves = TextInputs.of(inputs), PhotoInputs.of(inputs)
        best = cosines(*halves)[0].masked_fill(inputs["region_mask"] == 0, -1).amax(1).cpu()
        odds = 81.4 * best - 0.636 * torch.tensor([math.log(len(text.split())) for text in texts]) - 7.183
        if not MatchScore.is_on(self.network):  # an export
            return odds
        return odds + 3 * (joint - MatchScore.on(self.network)(*halves)[:, 0].cpu() - 0.75).clamp(min=0)

    @torch.no_grad()
    def point(self, text: str, photos: Sequence[Regions]) -> list[list[Found]]:
        """Where the text's things are."""
        config, encoder = self.config, getattr(self.network, "uniter", None)  # an export has only its graph
        if config.is_grounded or not (encoder or config.is_aligned):
            return [[] for _ in photos]
        words = typed_words(text, self.processor.tokenizer, config.max_position_embeddings)
        if not config.is_aligned:
            return self._transported(words, self.inputs(text, list(photos)), photos)
        named, vector = _named_classes(encoder, words) if encoder else {}, self.text_vector(text)
        return [_of_classes(named, photo) or _best_fitting(text, vector, photo) for photo in photos]

    def _transported(self, words: Words, inputs: Inputs, photos: Sequence[Regions]) -> list[list[Found]]:
        """The paper's alignment: each word goes to the region that takes most of it. The closest pairs are shown."""
        encoded, means, found = forward(self.network.uniter, inputs), functional.normalize(words.pieces, p=1), []
        states = encoded.text_hidden_state, encoded.region_hidden_state
        alignment = word_region_alignment(*states, None, inputs["region_mask"])
        for photo, plan, cost in zip(photos, means @ alignment.plan.cpu(), means @ alignment.cost.cpu(), strict=True):
            its_words: dict[int, list[int]] = defaultdict(list)
            for word, region in enumerate(plan.argmax(1).tolist()):
                its_words[region].append(word)
            leaders = sorted(its_words, key=lambda region: float(cost[its_words[region], region].min()))[:MOST_BOXES]
            found.append([found_box(photo.boxes[r], " ".join(words.typed[w] for w in its_words[r])) for r in leaders])
        return found

    def inputs(
        self, texts: str | list[str], photos: list[Regions] | None = None, vectors: torch.Tensor | None = None
    ) -> Inputs:
        limit = self.config.max_position_embeddings
        inputs = self.processor(text=texts, regions=photos, text_features=vectors, max_length=limit)
        return inputs_on_device(self.network, inputs)

    def _finite(self, values: torch.Tensor) -> torch.Tensor:
        if not values.isfinite().all():
            raise UserError(f"{self.name} gives NaN: its weights are not finite, as after a run that diverged.")
        return values.cpu()

    @torch.no_grad()
    def _probe(self) -> Answers:
        """What it answers to one fixed pair."""
        if self.config.is_aligned:  # the vectors are the dual encoder's, so any descendant of any starter serves
            return {"aligned": [1.0]}
        features = torch.arange(3.0 * self.config.region_feature_size).sin().view(3, -1)
        photo = Regions(features, torch.tensor([[0, 0, 9, 9], [1, 2, 5, 6], [4, 3, 8, 9]]), (9, 9))
        text = {"input_ids": torch.arange(1, 9, device=self.network.device)[None] * (self.config.vocab_size - 1) // 8}
        answers = {"joint": joint_scores(self.network, text | pad_regions([photo]))}
        if self.shortlist.is_fitted:
            answers |= {"text": self.shortlist.text_vectors(text)[0], "photo": embed_regions(self.network, [photo])[0]}
        return {name: self._finite(values).tolist() for name, values in answers.items()}


def find_model(folder: Path, manifest: Manifest, given: Model | None, device: Device = None) -> IndexModel:
    """The model that made the index: the one given or, failing that, the one at its place."""
    is_fitted, own = manifest["model"] == FITTED_MODEL, versioned(manifest["model"], 1)
    places = [str(folder / own)] if is_fitted else places_to_try(own, manifest.get("model_relative"), folder)
    candidates = [place for place in places if os.path.exists(place) or not os.path.isabs(own)]
    candidates = candidates or [str(place) for place in map(located, places) if os.path.exists(place)]
    if given is None and not candidates:
        raise FileNotFoundError(f"{folder} was made with {own}, which is gone. Give its new place with --model.")
    for model in (IndexModel(one, device) for one in (candidates if given is None else [given])):
        if model.answers_like(manifest["probe"]):
            if model.shortlist.is_fitted:
                return model
            if is_fitted and given is not None:
                return find_model(folder, manifest, None, device)
    raise UserError(
        f"{folder} was made with another model, so this one's queries would mean nothing in it. Give the model "
        f"that was at {places[-1]} with --model, or index the photos again in a new folder."
    )


def _named_classes(encoder: torch.nn.Module, words: Words) -> dict[int, str]:
    """The detector's classes that the text names, each with the first words that name it."""
    places = defaultdict[int, list[int]](list)
    for word, label in (word_classes(encoder, words.ids, words.pieces) > SURELY_NAMED).nonzero().tolist():
        if not places[label] or places[label][-1] == word - 1:
            places[label].append(word)
    return {label + 1: " ".join(words.typed[word] for word in its) for label, its in places.items()}


def _of_classes(named: dict[int, str], photo: Regions) -> list[Found]:
    if not named or photo.class_probs is None:
        return []
    (sureness, best), words = photo.class_probs[:, list(named)].max(1), list(named.values())
    return [found_box(photo.boxes[region], words[best[region]]) for region in (sureness > SURELY_SEEN).nonzero()[:, 0]]


def _best_fitting(text: str, vector: np.ndarray, photo: Regions) -> list[Found]:
    """For a thing that the detector does not know: the part that the dual encoder finds most like the text."""
    fits = functional.normalize(photo.features.float()) @ torch.from_numpy(vector)
    return [found_box(photo.boxes[(fits - (photo.positions[:, 6] >= WHOLE_AREA).float()).argmax()], text)]
