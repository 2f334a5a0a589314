"""The model of an index, known by what it answers. Unlike a hash of the weights, that holds for its export too."""

import copy
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from ..checkpoints.starter import located, versioned
from ..data.shards import Manifest
from ..inference.auto_classes import UniterProcessor  # `uniter search` leaves the registering to this import
from ..inference.opening import Model, on_device
from ..model.packing import PhotoInputs
from ..processing.extractor_base import Device, Extractor, Settings, same_extractor
from ..processing.regions import Regions, pad_regions
from ..runtime.errors import UserError
from ..runtime.identity import places_to_try, weights_digest
from ..tasks.ranking import Arrays
from ..tasks.ranking_steps import TorchSteps, has_steps, kept_things
from ..tasks.recall import Reranking, embed_regions, in_order, joint_scores, shortlist_of
from ..tasks.running import Inputs
from ..tasks.running import on_device as inputs_on_device
from .index_files import FITTED_MODEL

Answers = Mapping[str, list[float]]

PERCEIVING = r"grounding\.(perception|classes)\."
PROBE_TOLERANCE = 2e-3  # above what another processor or GPU changes


class IndexModel:
    processor: UniterProcessor

    def __init__(self, model: Model, device: Device = None) -> None:
        self.network, self.processor = self.pair = on_device(model, "retrieval", device)
        self.name = str(model) if isinstance(model, str | os.PathLike) else "The model"
        self.shortlist = shortlist_of(self.network.eval())
        self.reranking = Reranking.of(self.network.config)
        self.steps = TorchSteps(self.network) if has_steps(self.network) else None
        self.answers = self._probe()

    def answers_like(self, stored: Answers) -> bool:
        """A model without a shortlist is like its copy with one."""
        return all(
            len(values) == len(stored.get(name, [])) and np.allclose(values, stored[name], 0, PROBE_TOLERANCE)
            for name, values in self.answers.items()
        )

    def go_on_with(self, stored: Settings | None) -> None:
        """An aligned model reads any regions in its backbone's space, so an index keeps its settings and commits."""
        if not (stored and self.processor.extractor and self.network.config.is_aligned):
            return
        own = {name: value for name, value in self.processor.extractor.items() if value is not None}
        settings = dict(stored) | (own if same_extractor(stored, own) else {})  # local weights may have moved
        if settings != own and all(own.get(name) in (None, settings.get(name)) for name in ("name", "backbone")):
            self.processor = copy.copy(self.processor)  # a server shares it with other indexes
            self.processor.extractor, self.pair = settings, (self.network, self.processor)

    def extractor(self) -> Extractor:
        return self.processor.get_extractor(str(self.network.device))

    def text_vectors(self, texts: Sequence[str]) -> torch.Tensor:
        def work(part: np.ndarray) -> torch.Tensor:
            return self.shortlist.text_vectors(self.inputs([texts[place] for place in part]))

        return self._finite(in_order(self.network, np.array([len(text) // 4 + 2 for text in texts]), work))

    def kept_of(self, read: Callable[[int], Regions], lengths: np.ndarray) -> Arrays:
        """Each photo's `vector`, and for a descendant of the starter its `things`."""

        def embed(inputs: Inputs) -> torch.Tensor:
            things = [kept_things(self.network, PhotoInputs.of(inputs))] if self.steps else []
            return torch.cat([self.shortlist.photo_vectors(inputs).float(), *things], 1)

        kept = in_order(self.network, lengths, lambda part: embed_regions(self.network, list(map(read, part)), embed))
        width = self.network.config.region_feature_size if self.steps else kept.shape[1]
        vectors, things = np.split(self._finite(kept).numpy(), [width], 1)
        return {"vector": vectors} | ({"things": things} if self.steps else {})

    @cached_property
    def perception(self) -> str:
        """Changes whenever `things` would."""
        if not self.steps:
            return ""
        return weights_digest({k: v for k, v in self.network.state_dict().items() if re.search(PERCEIVING, k)})

    @torch.no_grad()
    def text_vector(self, text: str) -> np.ndarray:
        return self._finite(self.shortlist.text_vectors(self.inputs(text))[0]).float().numpy()

    @torch.no_grad()
    def photo_vector(self, photo: Regions) -> np.ndarray:
        return self._finite(embed_regions(self.network, [photo])[0]).float().numpy()

    def tokens(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and where each starts and ends in the text."""
        limit = self.network.config.max_position_embeddings
        encoded = self.processor.tokenizer(text, truncation=True, max_length=limit, return_offsets_mapping=True)
        return np.array(encoded["input_ids"]), np.array(encoded["offset_mapping"])

    @torch.no_grad()
    def joint_scores(self, texts: list[str], vectors: np.ndarray, photos: list[Regions]) -> torch.Tensor:
        """`vectors` are the texts' own, which spare an aligned model its text tower."""
        inputs = self.inputs(texts, photos, torch.from_numpy(vectors).float())
        return self._finite(joint_scores(self.network, inputs))

    def inputs(
        self, texts: str | list[str], photos: list[Regions] | None = None, vectors: torch.Tensor | None = None
    ) -> Inputs:
        limit = self.network.config.max_position_embeddings
        inputs = self.processor(text=texts, regions=photos, text_features=vectors, max_length=limit)
        return inputs_on_device(self.network, inputs)

    def _finite(self, values: torch.Tensor) -> torch.Tensor:
        if not values.isfinite().all():
            raise UserError(f"{self.name} gives NaN: its weights are not finite, as after a run that diverged.")
        return values.cpu()

    @torch.no_grad()
    def _probe(self) -> Answers:
        """What it answers to one fixed pair."""
        config = self.network.config
        features = torch.arange(3.0 * config.region_feature_size).sin().view(3, -1)
        photo = Regions(features, torch.tensor([[0, 0, 9, 9], [1, 2, 5, 6], [4, 3, 8, 9]]), (9, 9))
        text = {"input_ids": torch.arange(1, 9, device=self.network.device)[None] * (config.vocab_size - 1) // 8}
        if config.is_aligned:  # the vectors are the dual encoder's, so any descendant of any starter serves
            return {"aligned": [1.0]}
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
