"""The models and indexes that are served, and their answers to requests. One request runs at a time."""

import io
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import pyarrow.compute as pc
from PIL import Image

from ..checkpoints.starter import STARTER, is_starter_name, versioned
from ..data.digests import photo_digest
from ..data.store import STATE
from ..inference.answering import ROW_FIELDS, Answering, recent_regions
from ..inference.opening import Model
from ..inference.pages import as_jpeg
from ..processing.extractor_base import Device, choose_device
from ..processing.photo import JPEG_START, photo_size
from ..runtime.errors import MISTAKES
from ..runtime.files import PathLike
from ..search.index_files import MANIFEST, REGIONS, read_manifest
from ..search.querying import Hit, IndexedKey, SearchIndex
from ..tasks.classification import TEMPLATE, ZeroShot
from ..tasks.task import Record
from .requests import Predict, Refusal, Search

T = TypeVar("T")

STARTER_TASKS = ("retrieval", "referring", "vqa")  # `pretrain` has the weights of `retrieval`
NO_FILE = "This photo's file is missing, or has changed since it was indexed."


class LiveIndex:
    """It opens the folder again after an update, and goes on with what it has while one is unfinished."""

    def __init__(self, path: PathLike, model: Model | None, device: Device) -> None:
        self.path, self.device, self._turn = Path(path), device, threading.Lock()
        self._opened_at, self._made_by = self._version(), self._maker()
        self.index = SearchIndex(path, model, device=device)
        self._finder, self.classes = self.index.photo_finder(), _detected(self.index)

    def current(self) -> SearchIndex:
        with suppress(*MISTAKES):
            if (version := self._version()) != self._opened_at:
                model = self.index.model.pair if (maker := self._maker()) == self._made_by else None
                index = SearchIndex(self.path, model, device=self.device)
                with self._turn, self._finder:
                    self.index, self._finder = index, index.photo_finder()
                self._opened_at, self._made_by, self.classes = version, maker, _detected(index)
        return self.index

    def _version(self) -> list[tuple[int, int]]:
        files = self.path / MANIFEST, self.path / REGIONS / STATE
        return [(found.st_ino, found.st_mtime_ns) for found in map(os.stat, files)]

    def _maker(self) -> list[object]:
        return list(map(read_manifest(self.path).get, ("model", "probe")))

    def require(self, key: str) -> None:
        if key not in self.index.store:
            plain = "That photo is no longer among these."
            raise Refusal(404, "A key must be the `image` of a hit, and the index has no such photo.", plain)

    def file(self, key: str) -> bytes:
        """Only what was indexed is given out, whatever lies in its place by now. Any thread may ask."""
        with self._turn:
            self.require(key)
            with suppress(*MISTAKES):
                content, store = self._finder.read(key), self.index.store
                if photo_digest(content) == store.photo_of(key) or (not store.knows_file(key) and photo_size(content)):
                    return content
        raise Refusal(404, NO_FILE)

    def reduced(self, key: str, side: int) -> bytes:
        """As an upright JPEG. A camera's is decoded at a fraction of its size, which is several times as fast."""
        if (content := self.file(key)).startswith(JPEG_START):
            with suppress(Exception), Image.open(io.BytesIO(content)) as image:  # `read_photo` forgives more
                image.draft(None, (side, side))
                return as_jpeg(image, (side, side))
        return as_jpeg(content, (side, side))


class Service:
    """`models` and `indexes` go by the last part of their paths."""

    def __init__(self, sources: Sequence[PathLike] = (), device: Device = None) -> None:
        self.device = choose_device(device)
        self.models, self.indexes = dict[str, Answering](), dict[str, LiveIndex]()
        indexes = [source for source in sources if Path(source, MANIFEST).is_file()]
        for source in [source for source in sources if source not in indexes] or [STARTER] * (not indexes):
            self._add_starter(source) if is_starter_name(source) else self._add(source, source, None)
        for source in indexes:
            if is_starters := is_starter_name(own := read_manifest(Path(source))["model"]):
                self._add_starter(STARTER)
            is_loaded = is_starters and versioned(own, 1) == versioned(STARTER)
            live = LiveIndex(source, self.models[f"{STARTER}-retrieval"].pair if is_loaded else None, self.device)
            self.indexes[_new_name(source, self.indexes)] = live
            if not is_starters:
                self._add(source, live.index.model.pair, None)

    def _add_starter(self, name: PathLike) -> None:
        for task in STARTER_TASKS:
            if f"{name}-{task}" not in self.models:
                self._add(f"{name}-{task}", name, task)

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
            message = "No index is served. Make one with `uniter index`, and give it to `uniter serve`."
            raise Refusal(404, message, "There are no photos to search here.")
        return _named(self.indexes, name, "index")

    def search(self, request: Search) -> list[Hit]:
        index = (live := self.live_index(request.index)).current()
        if not (request.text or request.like or request.like_key or request.image or request.where):
            raise Refusal(422, "Give `text`, `like`, `like_key`, `image` or `where`.")
        if request.image and not index.num_texts:
            raise Refusal(422, "`image` finds texts, and this index has none. `like` finds similar photos.")
        network, processor = index.model.pair
        image, like = (
            photo and recent_regions(processor.get_extractor(network.device), photo, "The photo")
            for photo in (request.image, request.like)
        )
        if request.like_key is not None:
            live.require(request.like_key)
        options = request.model_dump(include={"min_match", "where", "rerank"})
        options["like"] = like if request.like_key is None else IndexedKey(request.like_key)
        return index.search(request.text, image, top_k=None if request.all else request.top_k, **options)

    def model_for(self, request: Predict) -> Answering:
        models = self.models if request.model is None else {request.model: _named(self.models, request.model, "model")}
        if request.labels is None:
            tasks = {request.task} if request.task else {model.task.name for model in models.values()}
            able = [one for one in models.values() if {one.task.name} == tasks]
        else:
            matchers = [one for one in models.values() if one.task.matches]
            able = [one for one in matchers if request.task in (None, "classification", one.task.name)]
        if able:
            return able[0]
        given = [f"`{name}`" for name in ("model", "task", "labels") if getattr(request, name) is not None]
        cause = f"{' and '.join(given)} conflict" if given[1:] else f"No model serves this {(*given, 'request')[0]}"
        served = ", ".join(f"{name} ({model.task.name})" for name, model in self.models.items())
        raise Refusal(422, f"{cause}. Choose a `model` or `task` from: {served}. `labels` need one for retrieval.")

    def photo_for(self, request: Predict) -> bytes:
        if request.image_key is not None:
            return self.live_index(request.index).file(request.image_key)
        if request.image is None:
            raise Refusal(422, "This task needs a photo as `image`.")
        return request.image

    def predict(self, request: Predict) -> Record:
        model = self.model_for(request)
        if (photos := request.images if model.paired else self.photo_for(request)) is None:
            raise Refusal(422, "This task needs two photos as `images`.")
        zero_shot = None if request.labels is None else ZeroShot(request.labels, request.template or TEMPLATE)
        return model.record(photos, request.model_dump(include=set(ROW_FIELDS), exclude_none=True), zero_shot)


def _detected(index: SearchIndex) -> list[str]:
    found = pc.list_flatten(index.store.table["objects"]).unique().to_pylist()
    return sorted({*found} & {*(index.store.class_names or [])[1:]})


def _new_name(source: PathLike, taken: Mapping[str, object]) -> str:
    name = os.fsencode(Path(os.path.abspath(source)).name).decode(errors="replace")
    return f"{name}-{len(taken) + 1}" if name in taken else name


def _named(choices: Mapping[str, T], name: str | None, kind: str) -> T:
    """By default the first."""
    if name is not None and name not in choices:
        plain = "This link is for other photos than those that are here."
        raise Refusal(404, f"There is no such `{kind}`. Choose from: {', '.join(choices)}.", plain)
    return choices[name or next(iter(choices))]
