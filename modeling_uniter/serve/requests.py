"""What a request may hold, and its limits. A photo is always its content, and never a path or a URL."""

import asyncio
import io
from typing import TYPE_CHECKING, Annotated, Self

from PIL import Image
from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from ..processing.photo import decoded_text, photo_formats
from ..runtime.errors import UserError

if TYPE_CHECKING:
    import fastapi

UPLOAD_SECONDS = 60  # a stalled upload holds a place in the queue
LARGEST_BODY, LARGEST_PHOTO, MOST_PIXELS = 32 << 20, 20 << 20, 64_000_000
LONGEST_TEXT, MOST_HITS, MOST_ITEMS = 1000, 100, 100


class Refusal(UserError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


async def body_of(request: "fastapi.Request") -> bytes:
    from starlette.requests import ClientDisconnect

    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > LARGEST_BODY:
                    raise Refusal(413, f"A request may have {LARGEST_BODY >> 20} MB.")
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"A request must arrive whole, within {UPLOAD_SECONDS} seconds.") from None
    return bytes(body)


def _photo(given: object) -> bytes | Image.Image:
    if isinstance(given, Image.Image):  # a server in front has opened it, so its file's size is no longer known
        _require_few_pixels(*given.size)
        return given
    if not (content := given if isinstance(given, bytes) else decoded_text(given, may_be_path=False)):
        raise ValueError("give the photo's content in base64. Paths and URLs are not read")
    if len(content) > LARGEST_PHOTO:
        raise ValueError(f"a photo may have {LARGEST_PHOTO >> 20} MB")
    try:
        width, height = Image.open(io.BytesIO(content), formats=photo_formats()).size
    except Image.DecompressionBombError:
        width = height = MOST_PIXELS
    except Exception:  # Pillow's readers raise many kinds of error on a damaged file
        raise ValueError("this is not a picture that can be read") from None
    _require_few_pixels(width, height)
    return content


def _require_few_pixels(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise ValueError(f"a photo may have {MOST_PIXELS // 10**6} megapixels")


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text


Photo = Annotated[bytes, PlainValidator(_photo)]
Text = Annotated[str, Field(max_length=LONGEST_TEXT), AfterValidator(_not_blank)]
Texts = Annotated[list[Text], Field(max_length=MOST_ITEMS)]
Value = Annotated[str, Field(max_length=LONGEST_TEXT)] | int | float | bool | None


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    def read(cls, body: object) -> Self:
        try:
            return cls.model_validate_json(body) if isinstance(body, bytes) else cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            where = f"`{first['loc'][0]!s:.50}`" if first["loc"] else "The request"
            raise Refusal(422, f"{where}: {first['msg'].removeprefix('Value error, ')}.") from None


class Search(Request):
    text: Text | None = None
    like: Photo | None = None
    like_key: Text | None = None
    image: Photo | None = None
    top_k: Annotated[int, Field(ge=1, le=MOST_HITS)] = 10
    min_match: Annotated[float, Field(ge=0, le=1)] = 0.0
    where: (
        Annotated[
            dict[Text, Value | Annotated[list[Value], Field(max_length=MOST_ITEMS)]], Field(max_length=MOST_ITEMS)
        ]
        | Text
        | Texts
        | None
    ) = None
    rerank: bool = True
    index: Text | None = None


class Predict(Request):
    task: Text | None = None
    model: Text | None = None
    image: Photo | None = None
    images: Annotated[list[Photo], Field(min_length=2, max_length=2)] | None = None
    text: Text | None = Field(None, validation_alias=AliasChoices("text", "question"))
    choices: Texts | None = None
    rationales: Texts | None = None
    labels: Texts | None = Field(None, validation_alias=AliasChoices("labels", "candidate_labels"))
    template: Text | None = None
