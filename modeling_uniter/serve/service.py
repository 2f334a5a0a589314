"""What a request may hold, and the answers of the models and indexes that are served. One request runs at a time."""

import io
import json
import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, ClassVar, Self, TypeVar

import pyarrow.compute as pc
from PIL import Image
from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from ..checkpoints.starter import STARTER, is_starter_name, versioned
from ..data.digests import photo_digest
from ..data.store import STATE
from ..inference.answering import ROW_FIELDS, Answering, recent_regions
from ..inference.opening import Model
from ..inference.pages import as_jpeg
from ..processing.extractor_base import Device, choose_device
from ..processing.photo import JPEG_START, MOST_FRAME_PIXELS, MOST_FRAMES, decoded_text, photo_formats, photo_size
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import PathLike
from ..search.index_files import MANIFEST, REGIONS, read_manifest
from ..search.querying import Hit, IndexedKey, SearchIndex
from ..tasks.classification import TEMPLATE, ZeroShot
from ..tasks.task import Record

T = TypeVar("T")

LARGEST_PHOTO, MOST_PIXELS = 20 << 20, 64_000_000
LONGEST_TEXT, MOST_HITS, MOST_ITEMS = 1000, 1000, 100
STARTER_TASKS = ("retrieval", "referring", "vqa")  # `pretrain` has the weights of `retrieval`
NO_FILE = "This photo's file is missing, or has changed since it was indexed."


class Refusal(UserError):
    """`plain` says it to a visitor of the page, who knows no fields."""

    def __init__(self, status: int, message: str, plain: str | None = None) -> None:
        super().__init__(message)
        self.status, self.plain = status, plain or message


def each_once(fields: Sequence[tuple[str, object]]) -> dict[str, object]:
    """JSON's readers let the last of two win."""
    if repeated := [name for name, count in Counter(name for name, _ in fields).items() if count > 1]:
        raise Refusal(422, f"`{repeated[0]:.50}` is given twice. Give it once.")
    return dict(fields)


def _photo(given: object) -> bytes | Image.Image:
    if isinstance(given, Image.Image):  # a server in front has opened it, so its file's size is no longer known
        _require_few_pixels(given)
        return given
    if not (content := given if isinstance(given, bytes) else decoded_text(given, may_be_path=False)):
        raise ValueError("give the photo's content in base64. Paths and URLs are not read")
    if len(content) > LARGEST_PHOTO:
        raise ValueError(f"a photo may have {LARGEST_PHOTO >> 20} MB")
    try:
        image = Image.open(io.BytesIO(content), formats=photo_formats())
    except Image.DecompressionBombError:
        raise ValueError(f"a photo may have {MOST_PIXELS // 10**6} megapixels") from None
    except Exception:  # Pillow's readers raise many kinds of error on a damaged file
        raise ValueError("this is not a picture that can be read") from None
    _require_few_pixels(image)
    return content


def _require_few_pixels(image: Image.Image) -> None:
    """Of every frame that reading may come to. Reaching an animation's frame decodes those before it."""
    start, pixels = image.tell(), [image.width * image.height]
    with suppress(Exception):  # the frames end, or a damaged one ends them
        for frame in range(start + 1, MOST_FRAMES):
            if pixels[-1] > MOST_PIXELS or (image.format != "TIFF" and sum(pixels) > MOST_FRAME_PIXELS):
                break
            image.seek(frame)
            pixels.append(image.width * image.height)
    if max(pixels) > MOST_PIXELS:
        raise ValueError(f"a photo may have {MOST_PIXELS // 10**6} megapixels")
    if image.tell() != start:
        image.seek(start)


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text


Photo = Annotated[bytes, PlainValidator(_photo)]
Text = Annotated[str, Field(max_length=LONGEST_TEXT), AfterValidator(_not_blank)]
Texts = Annotated[list[Text], Field(max_length=MOST_ITEMS)]
Value = Annotated[str, Field(max_length=LONGEST_TEXT)] | int | float | bool | None
Values = Annotated[list[Value], Field(max_length=MOST_ITEMS)]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    rivals: ClassVar[list[tuple[str, ...]]] = []  # of each of these, one may be given
    index: Text | None = None

    @classmethod
    def read(cls, body: object) -> Self:
        try:
            request = cls.model_validate_json(body) if isinstance(body, bytes) else cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            where, cause = f"`{first['loc'][0]!s:.50}`" if first["loc"] else "The request", first["msg"]
            if first["type"] == "value_error":
                cause = cause.removeprefix("Value error, ")
                raise Refusal(422, f"{where}: {cause}.", f"{cause[0].upper()}{cause[1:]}.") from None
            if first["type"] == "extra_forbidden":
                cause = f"there is no such field, or it repeats another. The fields are: {', '.join(cls.model_fields)}"
            plain = f"A text may have {LONGEST_TEXT:,} characters, and a list {MOST_ITEMS} items."
            raise Refusal(422, f"{where}: {cause}.", plain) from None
        if isinstance(body, bytes):
            json.loads(body, object_pairs_hook=each_once, parse_int=str)
        for names in cls.rivals:
            if len(given := [name for name in names if getattr(request, name) is not None]) > 1:
                raise Refusal(422, f"`{given[0]}` and `{given[1]}` conflict. Give one of them.")
        request.check()
        return request

    def check(self) -> None:
        """Refuse other fields that do not go together."""


class Search(Request):
    rivals = [("image", "text"), ("image", "like", "like_key")]
    text: Text | None = None
    like: Photo | None = None
    like_key: Text | None = None
    image: Photo | None = None
    where: Annotated[dict[Text, Value | Values], Field(max_length=MOST_ITEMS)] | Text | Texts | None = None
    top_k: Annotated[int, Field(ge=1, le=MOST_HITS)] | None = 10
    all: bool = False
    min_match: Annotated[float, Field(ge=0, le=1)] | None = None
    rerank: bool = True

    def check(self) -> None:
        if {"all", "top_k"} <= self.model_fields_set and self.all != (self.top_k is None):
            raise Refusal(422, "`all` and `top_k` conflict. Give one of them.")


class Predict(Request):
    rivals = [("image", "image_key", "images"), *(("labels", name) for name in ("text", "choices", "rationales"))]
    task: Text | None = None
    model: Text | None = None
    image: Photo | None = None
    image_key: Text | None = None
    images: Annotated[list[Photo], Field(min_length=2, max_length=2)] | None = None
    text: Text | None = Field(None, validation_alias=AliasChoices("text", "question"))
    choices: Texts | None = None
    rationales: Texts | None = None
    labels: Texts | None = Field(None, validation_alias=AliasChoices("labels", "candidate_labels"))
    template: Text | None = None

    def check(self) -> None:
        for name, needed in (("template", "labels"), ("index", "image_key")):
            if getattr(self, name) is not None and getattr(self, needed) is None:
                raise Refusal(422, f"`{name}` goes only with `{needed}`.")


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
