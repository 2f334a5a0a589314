"""Any form of a picture to an upright RGB image."""

import base64
import io
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageStat, JpegImagePlugin, UnidentifiedImageError

from .errors import UserError

try:
    from pillow_heif import register_heif_opener

    register_heif_opener()
except ImportError:  # a checkpoint's code also runs where only Transformers is installed
    pass

Size = tuple[int, int]  # width, height

# Pillow knows these formats but decodes them only through another program, or not at all.
NOT_PHOTOS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
JPEG_START, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
REDUCED_ABOVE_PIXELS, REDUCED_PIXELS, MOST_JPEG_PIXELS = 32e6, 3e6, 256e6
SENSOR_BITS = (8, 10, 12, 14, 16)
FLOAT_OVERSHOOT = 0.25  # of their range, as resizing and sharpening leave it
BRIGHTEST_SHARE = 4  # floats up to this are shares of white: on a scale to 255 they would be black
ANIMATIONS, MOST_FRAMES, MOST_FRAME_PIXELS = ("GIF", "PNG", "WEBP", "AVIF"), 100, 100e6  # that are looked through
FAINT_FRAME, BLANK_PAGE = 16, 2  # standard deviations, in levels of 255
NEARLY_WHITE, DARK = 225, (48, 48, 48)
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A data URL, or how JPEG, PNG, GIF, WebP, BMP, TIFF, HEIF and AVIF start in base64.
_BASE64 = re.compile(
    r"data:[^,]{0,100};base64,|(?=/9j/|_9j_|iVBORw0K|R0lGOD|UklGR|Qk[0-3].{5}AAAA|SUkqA|TU0AK|AAAA..Z0eX)"
)
SHORTEST_BASE64 = 40
_DRAINED: WeakKeyDictionary[object, bytes] = WeakKeyDictionary()  # a table is read twice, and a stream only once


class UnreadablePhoto(UserError):
    """One photo is at fault, so a caller with many can go on. `reason` is the message without the photo's name."""

    reason: str


@dataclass(frozen=True)
class Photo:
    """An upright RGB `image`, and the `size` that boxes refer to. A very large JPEG's image is smaller than that."""

    image: Image.Image
    size: Size


def read_photo(picture: object, name: object = None, reduce: bool = True) -> Photo:
    """From a path, encoded bytes, base64, an open file, a `datasets` cell, a PIL image, an array or a tensor."""
    if isinstance(picture, Photo):
        return picture
    if isinstance(picture, Mapping):
        picture = picture.get("bytes") or picture.get("path")
    if (content := held_bytes(picture)) is not None:
        picture = content
    elif isinstance(picture, str | os.PathLike):
        picture, name = Path(picture).read_bytes(), name or picture
    with _named_failures(name):
        if isinstance(picture, bytes) and picture.startswith(JPEG_START):
            return _read_jpeg(picture, reduce)
        image = _rgb(_image_of(picture))
    return Photo(image, image.size)


def held_bytes(picture: object) -> bytes | None:
    """The encoded picture, if it is given as bytes, base64 or an open file. A file is left where it stood."""
    if isinstance(picture, bytes | bytearray | memoryview):
        return bytes(picture)
    if not hasattr(picture, "read"):
        return decoded_text(picture)
    if not (isinstance(picture, io.IOBase) and picture.seekable()):
        return _DRAINED.setdefault(picture, picture.read())
    place = picture.tell()
    picture.seek(0)  # it may just have been written, or read for an earlier call
    content = picture.read()
    picture.seek(place)
    return content


def decoded_text(text: object, may_be_path: bool = True) -> bytes | None:
    """The bytes of a picture in base64. A path has a character that base64 lacks, or else names a file."""
    if not isinstance(text, str) or not (start := _BASE64.match(text)):
        return None
    if start.end() or not may_be_path or (len(text) >= SHORTEST_BASE64 and not os.path.exists(text)):
        with suppress(ValueError):
            letters = "".join(text[start.end() :].split()).rstrip("=")
            return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    return b"" if start.end() else None


def load_photo(picture: object, name: object = None) -> Image.Image:
    """The image of `read_photo` at its full size."""
    return read_photo(picture, name, reduce=False).image


def photo_size(content: bytes, name: object = None) -> Size:
    """The upright size. A JPEG is not decoded for it."""
    if not content.startswith(JPEG_START):
        return read_photo(content, name).size
    with _named_failures(name):
        return _upright_size(_Jpeg(io.BytesIO(content)))


def photo_formats() -> list[str]:
    Image.init()
    return [kind for kind in Image.ID if kind not in NOT_PHOTOS]


@contextmanager
def _named_failures(name: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file
        reason = "it is not a picture that Pillow reads" if isinstance(error, UnidentifiedImageError) else str(error)
        failure = UnreadablePhoto(f"{name or 'The photo'} cannot be read: {reason}.")
        failure.reason = reason
        raise failure from error


class _Jpeg(JpegImagePlugin.JpegImageFile):
    """`Image.open` refuses a phone's 200 megapixels."""

    def _read_dpi_from_exif(self) -> None:
        """A malformed resolution would stop the file from opening."""


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers show a photo whose EXIF they cannot parse, as it is stored
        return int(image.getexif()[ExifTags.Base.Orientation])
    return 1


def _upright_size(image: Image.Image) -> Size:
    return (image.height, image.width) if _orientation(image) in (5, 6, 7, 8) else image.size


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's own function writes the EXIF back, and fails on any malformed tag."""
    image.load()  # which turns a TIFF
    if (turn := TURNS.get(_orientation(image))) is None:
        return image
    turned = image.transpose(turn)
    turned.info = {key: value for key, value in image.info.items() if not re.search("exif|xmp", str(key))}
    return turned


def _read_jpeg(content: bytes, reduce: bool) -> Photo:
    try:
        return _decode_jpeg(content, reduce)
    except OSError:
        # Some cameras leave out the end marker. If no pixel is missing, what stands before the marker changes none.
        closed, filled = (_decode_jpeg(content + filler + JPEG_END, reduce) for filler in (b"", b"\xaa" * 64))
        if closed.image.tobytes() != filled.image.tobytes():
            raise
        return closed


def _decode_jpeg(content: bytes, reduce: bool) -> Photo:
    image = _Jpeg(io.BytesIO(content))
    size, pixels = _upright_size(image), image.width * image.height
    if pixels > MOST_JPEG_PIXELS:
        raise UserError(f"it has {pixels / 1e6:.0f} megapixels, and a photo may have {MOST_JPEG_PIXELS / 1e6:.0f}")
    if reduce and pixels > REDUCED_ABOVE_PIXELS:
        scale = math.sqrt(REDUCED_PIXELS / pixels)
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    return Photo(_rgb(_upright(image)), size)


def _image_of(picture: Any) -> Image.Image:
    if isinstance(picture, bytes):
        return _open(picture)
    if hasattr(picture, "is_floating_point"):  # a tensor. A search reads photos without importing PyTorch
        return _from_array((picture.float() if picture.is_floating_point() else picture).numpy(force=True))
    if isinstance(picture, np.ndarray):
        return _from_array(picture)
    if isinstance(picture, Image.Image):
        return _shown(picture)
    raise UserError(
        f"a photo must be a path, bytes, base64, an open file, a PIL image or an array, not a {type(picture).__name__}"
    )


def _shown(image: Image.Image) -> Image.Image:
    """Of a picture that the caller has opened, and that is left as it is. A later frame is the caller's own choice."""
    if image.tell() or image.format not in (*ANIMATIONS, "TIFF"):
        return _upright(image).copy()
    if image.format in ("WEBP", "AVIF"):  # these keep a decoder, and the others their file
        image.seek(_frame_to_show(image))
        shown = _upright(image).copy()
        image.seek(0)
        return shown
    content = isinstance(file := getattr(image, "_fp", None), io.IOBase) and not file.closed and held_bytes(file)
    return _open(content) if content and _frame_to_show(Image.open(io.BytesIO(content))) else _upright(image).copy()


def _open(content: bytes) -> Image.Image:
    first, image, swapped = (Image.open(io.BytesIO(content), formats=photo_formats()) for _ in range(3))
    image.seek(frame := _frame_to_show(first) or image.tell())
    if "RGB;16" not in str(image.tile[:1]):
        return _upright(image)
    # Of 16-bit colour Pillow keeps the high bytes, which 12 bits leave dark. The other byte order gives the low ones.
    swapped.seek(frame)
    swapped.tile = list(map(_in_other_byte_order, swapped.tile))
    high, low = (np.asarray(_upright(part), np.uint16) for part in (image, swapped))
    return _from_array(high << 8 | low)


def _frame_to_show(image: Image.Image) -> int:
    """The first, unless that is a thumbnail, or blank or faint as a fade begins. It may leave `image` at any frame."""
    if image.format == "TIFF":
        pages = _full_pages(image)
    elif image.format in ANIMATIONS and getattr(image, "is_animated", False):
        pages = list(range(MOST_FRAMES))
    else:
        return 0
    contrasts, pixels = [], 0
    with suppress(Exception):  # the frames end, or a damaged one ends them
        for page in pages if len(pages) > 1 else ():
            image.seek(page)
            if (pixels := pixels + image.width * image.height) > MOST_FRAME_PIXELS:
                break
            contrasts.append(max(ImageStat.Stat(_rgb(image)).stddev))
            if contrasts[0] >= FAINT_FRAME or (image.format == "TIFF" and contrasts[-1] >= BLANK_PAGE):
                break
    return next((page for page, one in zip(pages, contrasts, strict=False) if one >= 0.9 * max(contrasts)), pages[0])


def _full_pages(image: Image.Image) -> list[int]:
    """Those of a TIFF that are no thumbnails. A RAW file is a TIFF too, whose picture lies outside its pages."""
    tag, sizes, marked = ExifTags.Base, [], set()
    is_raw = tag.SubIFDs in (tags := getattr(image, "tag_v2", {})) and tag.DNGVersion in tags
    has_more = tag.SubIFDs in tags or getattr(image, "is_animated", False)
    with suppress(Exception):
        for page in range(MOST_FRAMES):
            image.seek(page)
            sizes.append(image.size)
            if is_raw or tags.get(tag.NewSubfileType, 0) & 1 or tags.get(tag.SubfileType) == 2:
                marked.add(page)

    def is_small_copy(width: int, height: int) -> bool:
        return any(
            wide >= 3 * width and math.isclose(wide * height, high * width, rel_tol=0.03) for wide, high in sizes
        )

    pages = [page for page, size in enumerate(sizes) if page not in marked and not is_small_copy(*size)]
    if marked and has_more and not pages:
        raise UserError("only its thumbnail can be decoded, as in a camera's RAW file. Export it as JPEG or TIFF")
    return pages or [0]


def _in_other_byte_order(tile: "ImageFile._Tile") -> "ImageFile._Tile":
    layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
    other = "RGB;16L" if layout == "RGB;16B" else "RGB;16B"
    return tile._replace(args=(other, *rest))


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or not array.size or (array.ndim == 3 and array.shape[2] > 4):
        raise UserError(f"an array of shape {array.shape} is not one picture")
    return Image.fromarray(_to_bytes(array))


def _to_bytes(array: np.ndarray) -> np.ndarray:
    """Few files say how many of their bits the sensor filled, so the range is the smallest that holds the values."""
    is_float, darkest, brightest = array.dtype.kind in "fb", float(array.min()), float(array.max())
    slack = FLOAT_OVERSHOOT * is_float
    bits = next((bits for bits in SENSOR_BITS if brightest < 2**bits * (1 + slack)), None)
    if bits is None or darkest < -slack * brightest:
        raise UserError("its values are not in 0–1, 0–255 or 0–65535. Pass the picture before normalisation")
    if is_float and brightest <= BRIGHTEST_SHARE:
        array = array * 255.0
    return (array.round() if bits == 8 else array // 2 ** (bits - 8)).clip(0, 255).astype(np.uint8)


def _is_white(drawing: Image.Image) -> bool:
    """Whether most of its outline would vanish on white. The rounded corners of a page are no outline."""
    alpha = np.asarray(drawing.getchannel("A"))
    solid = np.pad(alpha > alpha.max() // 2, 1, "edge")
    outline = solid[1:-1, 1:-1] & ~(solid[:-2, 1:-1] & solid[2:, 1:-1] & solid[1:-1, :-2] & solid[1:-1, 2:])
    return bool(
        outline.any() and solid.mean() < 0.95 and np.median(np.asarray(drawing.convert("L"))[outline]) > NEARLY_WHITE
    )


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep grey to white
        image = Image.fromarray(_to_bytes(np.asarray(image)))
    if image.has_transparency_data:
        drawing = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, DARK if _is_white(drawing) else "white"), drawing)
    return image if image.mode == "RGB" else image.convert("RGB")
