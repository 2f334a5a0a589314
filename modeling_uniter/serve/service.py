"""The models and indexes that are served, and their answers to requests. One request runs at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ..checkpoints.starter import STARTER, STARTER_TASKS, is_starter_name
from ..data.store import STATE
from ..inference.answering import ROW_FIELDS, Answering, recent_regions
from ..inference.opening import Model, on_device
from ..processing.extractor_base import Device, choose_device
from ..processing.regions import Regions
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import PathLike
from ..search.gallery import Hit
from ..search.index_files import MANIFEST, REGIONS, read_manifest
from ..search.querying import IndexedKey, SearchIndex
from ..tasks.classification import TEMPLATE, ZeroShot
from ..tasks.task import Record
from .requests import Predict, Refusal, Search

T = TypeVar("T")


class LiveIndex:
    """It opens the folder again after an update, and goes on with what it has while one is unfinished."""

    def __init__(self, path: PathLike, model: Model | None, device: Device) -> None:
        self.path, self.device, self._opened_at = Path(path), device, _version(Path(path))
        self.index = self._open(model)
        self.finder = self.index.photo_finder()

    def _open(self, model: Model | None) -> SearchIndex:
        index = SearchIndex(self.path, model)
        on_device(index.model.pair, None, self.device)
        return index

    def current(self) -> SearchIndex:
        with suppress(*MISTAKES):
            if (version := _version(self.path)) != self._opened_at:
                model = self.index.model
                is_same = model.answers_like(read_manifest(self.path)["probe"])
                self.index, self._opened_at = self._open(model.pair if is_same else None), version
                self.finder.close()
                self.finder = self.index.photo_finder()
        return self.index


def _version(index: Path) -> list[tuple[int, int]]:
    return [(found.st_ino, found.st_mtime_ns) for found in map(os.stat, (index / MANIFEST, index / REGIONS / STATE))]


class Service:
    """`models` and `indexes` go by the last part of their paths, which is all that a client gets to know of them."""

    def __init__(self, sources: Sequence[PathLike] = (), device: Device = None) -> None:
        self.device = choose_device(device)
        self.models, self.indexes = dict[str, Answering](), dict[str, LiveIndex]()
        indexes = [source for source in sources if Path(source, MANIFEST).is_file()]
        for source in [source for source in sources if source not in indexes] or [STARTER] * (not indexes):
            self._add_starter() if is_starter_name(source) else self._add(source, source, None)
        for source in indexes:
            if (own := read_manifest(Path(source))["model"]) == STARTER:
                self._add_starter()
            known = self.models[f"{STARTER}-retrieval"] if own == STARTER else None
            live = LiveIndex(source, known.pair if known else None, self.device)
            self.indexes[_new_name(source, self.indexes)] = live
            if not known:
                self._add(source, live.index.model.pair, None)

    def _add_starter(self) -> None:
        for task in STARTER_TASKS:
            if f"{STARTER}-{task}" not in self.models:
                self._add(f"{STARTER}-{task}", STARTER, task)

    def _add(self, name: PathLike, model: Model, task: str | None) -> None:
        self.models[_new_name(name, self.models)] = added = Answering(model, task, self.device)
        added.fed.require_extra_regions(given=False)

    def load_extractors(self) -> None:
        """Now, so that the first visitor does not wait for them."""
        for model in self.models.values():
            if model.processor.extractor is not None:
                model.extractor().load(detect=True)
            if model.processor.aligned:
                model.processor.text_features(["a photo"])

    def health(self) -> dict[str, object]:
        indexes = {name: live.current() for name, live in self.indexes.items()}
        return {
            "status": "ok",
            "models": {name: model.task.name for name, model in self.models.items()},
            "indexes": {name: {"photos": its.num_photos, "texts": its.num_texts} for name, its in indexes.items()},
        }

    def live_index(self, name: str | None) -> LiveIndex:
        if not self.indexes:
            raise Refusal(404, "No index is served. Make one with `uniter index`, and give it to `uniter serve`.")
        return _named(self.indexes, name, "index")

    def search(self, request: Search) -> list[Hit]:
        index, like = self.live_index(request.index).current(), request.like
        if request.like_key is not None and (like or request.like_key not in index.store):
            raise Refusal(404, "`like_key` must be the `image` of a hit, and goes in place of `like`.")
        options = request.model_dump(include={"top_k", "min_match", "where", "rerank"})
        key = None if request.like_key is None else IndexedKey(request.like_key)
        image, like_photo = (self._regions_of(photo, index) for photo in (request.image, like))
        return index.search(request.text, image, like=key or like_photo, **options)

    def _regions_of(self, photo: bytes | None, index: SearchIndex) -> Regions | None:
        return None if photo is None else recent_regions(index.model.extractor(), photo, "The photo")

    def able_to(self, task: str | None, by_labels: bool = False) -> Iterator[tuple[str, Answering]]:
        return (
            (name, model)
            for name, model in self.models.items()
            if (model.task.matches if by_labels else task in (None, model.task.name))
        )

    def model_for(self, request: Predict) -> Answering:
        able = dict(self.able_to(request.task, request.labels is not None))
        tasks = sorted({model.task.name for model in self.models.values()})
        is_open = not (request.task or request.model or request.labels) and len(tasks) > 1
        if not able or is_open:
            remedy = ", or `labels` to classify by" * any(self.able_to(None, by_labels=True))
            raise Refusal(422, f"Give as `task` one of those that are served: {', '.join(tasks)}{remedy}.")
        return _named(able, request.model, "model")

    def predict(self, request: Predict) -> Record:
        model = self.model_for(request)
        if (photos := request.images if model.paired else request.image) is None:
            raise Refusal(422, f"This task needs {'two photos as `images`' if model.paired else 'a photo as `image`'}.")
        if request.labels is not None:
            return model.record({"image": photos}, ZeroShot(request.labels, request.template or TEMPLATE))
        row = request.model_dump(include=set(ROW_FIELDS), exclude_none=True)
        if unused := sorted(row.keys() - model.fields.keys()):
            raise UserError(f"A {model.task.name} model takes no `{unused[0]}`.")
        if absent := [name for name in model.needed[1:] if name not in row]:
            raise UserError(f"A {model.task.name} model needs `{absent[0]}`.")
        return model.record(row | {"image": photos})


def _new_name(source: PathLike, taken: Mapping[str, object]) -> str:
    name = Path(os.path.abspath(source)).name
    return f"{name}-{len(taken) + 1}" if name in taken else name


def _named(choices: Mapping[str, T], name: str | None, kind: str) -> T:
    """By default the first."""
    if name is not None and name not in choices:
        raise Refusal(404, f"There is no such `{kind}` for this request. Choose from: {', '.join(choices)}.")
    return choices[name or next(iter(choices))]
