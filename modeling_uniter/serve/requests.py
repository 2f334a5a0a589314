"""What a request may hold, and its limits. A photo is its content or a hit's key, and never a path or a URL."""

import io
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, ClassVar, Self

from PIL import Image
from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from ..processing.photo import MOST_FRAME_PIXELS, MOST_FRAMES, decoded_text, photo_formats
from ..runtime.errors import UserError

LARGEST_PHOTO, MOST_PIXELS = 20 << 20, 64_000_000
LONGEST_TEXT, MOST_HITS, MOST_ITEMS = 1000, 1000, 100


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
