"""Telling that data are the same: hashes that do not depend on Arrow's layout, and thumbnails of photos."""

import hashlib
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from PIL import ExifTags, Image, JpegImagePlugin

from ..processing.photo import JPEG_START, Photo, read_photo
from ..runtime.files import digest
from .sampling import mix

if TYPE_CHECKING:
    from ..processing.regions import Regions

DIGITS = 32  # of every digest here
_ROWS_AT_ONCE = 1 << 15

SIDE, COLOUR_SIDE = 32, 8
THUMBNAIL = np.dtype(
    [("size", "<u4", 2), ("lossless", "?"), ("grey", "u1", (SIDE, SIDE)), ("colour", "u1", (2, *[COLOUR_SIDE] * 2))]
)
# In levels of 255. Codecs and filters move a cell the more, the fewer pixels it has.
LEAST_NOISE, NOISE_OF_A_PIXEL, MOST_NOISE = 6, 1280, 32
OUTLINE_NOISE = 6  # in the mean of a sixteenth of the picture
NEIGHBOURS = 12  # further copies are reached through these
FREQUENCIES, MOST_DIFFERING_BITS = 16, 48  # unrelated photos differ in about half of the 256 bits
PLAIN_SHARE = 0.3  # of a picture in one shade, as the background of a drawing or a product is
LOSSLESS = ("PNG", "BMP", "TIFF", "PPM")
DATE_TAGS = (ExifTags.Base.DateTimeOriginal, ExifTags.Base.DateTimeDigitized, ExifTags.Base.DateTime)  # best first
_AT_ONCE = 1 << 13


def photo_digest(content: bytes, boxes: object = None) -> str:
    """Of a photo's file, and of the boxes given for it."""
    return hashlib.sha256(content + repr(boxes).encode()).hexdigest()[:DIGITS]


def joined_digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:DIGITS]


def copy_digest(regions: "Regions") -> str:
    """The fingerprint of a photo that an index copied from another source."""
    return joined_digest(*(part.float().numpy(force=True).tobytes() for part in (regions.features, regions.boxes)))


def regions_digest(regions: "Regions") -> str:
    return digest(*(part.float().numpy(force=True) for part in (regions.features, regions.boxes)))


def stored_digest(regions: "Regions") -> str:
    """The same before and after a store has rounded the features."""
    return digest(*(part.float().numpy(force=True) for part in (regions.features.half(), regions.boxes)))


def table_digest(table: pa.Table) -> str:
    """A column without any value does not count, so a task may gain optional columns."""
    hashes: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
    for name, column in zip(table.column_names, table.columns, strict=True):
        for chunk in column.chunks if column.null_count < len(column) else []:
            for role, values in _plain_arrays(chunk, name):
                hashes[role].update(np.ascontiguousarray(values).view(np.uint8).data)
    return digest(sorted((role, content.hexdigest()) for role, content in hashes.items()))


def _plain_arrays(array: pa.Array, role: str) -> Iterator[tuple[str, np.ndarray]]:
    yield f"{role}?", array.is_valid().to_numpy(zero_copy_only=False)
    array = array.drop_null()
    if pa.types.is_map(array.type):
        array = array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
    if pa.types.is_struct(array.type):
        for field, values in zip(array.type, array.flatten(), strict=True):
            yield from _plain_arrays(values, f"{role}.{field.name}")
    elif pa.types.is_list(array.type):
        yield f"{role}#", pc.list_value_length(array).to_numpy()
        yield from _plain_arrays(array.flatten(), f"{role}[]")
    elif pa.types.is_string(array.type):
        yield from zip((f"{role}#", role), _ragged(array), strict=True)
    else:
        yield role, array.to_numpy(zero_copy_only=False)


def _ragged(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The lengths of texts or of lists of numbers, and all their bytes or numbers."""
    if pa.types.is_list(array.type):
        return pc.list_value_length(array).fill_null(0).to_numpy(), array.flatten().to_numpy()
    if not len(array):
        return np.empty(0, np.int32), np.empty(0, np.uint8)
    _, offsets, content = array.buffers()
    bounds = np.frombuffer(offsets, np.int32)[array.offset : array.offset + len(array) + 1]
    return np.diff(bounds), np.frombuffer(content or b"", np.uint8)[bounds[0] : bounds[-1]]


def cell_hashes(column: pa.ChunkedArray) -> np.ndarray:
    """64 bits for each text or list of numbers: the sum of its values, each times a random factor for its place."""
    hashes, done = np.empty(len(column), np.uint64), 0
    for batch in pa.table([column], ["cells"]).to_batches(_ROWS_AT_ONCE):
        lengths, values = _ragged(batch["cells"])
        ends = lengths.cumsum()
        factors = mix(0, np.arange(lengths.max(initial=0)))[np.arange(len(values)) - (ends - lengths).repeat(lengths)]
        sums = np.concatenate([np.zeros(1, np.uint64), (factors * (values.astype(np.uint64) + 1)).cumsum()])
        hashes[done : done + len(batch)] = sums[ends] - sums[ends - lengths]
        done += len(batch)
    return hashes


class Traits(NamedTuple):
    """What a store keeps of a photo's file beside the regions. `taken` is the camera's own time, as ISO text."""

    thumbnail: bytes = b""
    taken: str | None = None


def traits_of(content: bytes, photo: Photo | None = None) -> Traits:
    """Of a file, whose `photo` the caller may have decoded already."""
    photo, lossless, taken = photo or read_photo(content), False, None
    with suppress(Exception):  # Pillow raises many kinds of error on malformed EXIF
        header = (JpegImagePlugin.JpegImageFile if content.startswith(JPEG_START) else Image.open)(io.BytesIO(content))
        lossless, exif = header.format in LOSSLESS, header.getexif()
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
        for tag in reversed(DATE_TAGS):
            with suppress(ValueError, TypeError):  # a camera whose clock was never set writes zeros or spaces
                numbers = re.findall(r"\d+", str(tags.get(tag)))[:6]
                taken = datetime(*map(int, numbers)).isoformat()  # type: ignore[arg-type]
    grey, *colours = photo.image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).convert("YCbCr").split()
    colour = [np.asarray(plane.reduce(SIDE // COLOUR_SIDE)) for plane in colours]
    return Traits(np.array((photo.size, lossless, np.asarray(grey), colour), THUMBNAIL).tobytes(), taken)


def as_thumbnails(cells: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(cells), THUMBNAIL)


def are_alike(first: np.ndarray, second: np.ndarray, gain: np.ndarray | float = 1.0) -> np.ndarray:
    """For each pair of thumbnails, whether saving or resizing explains how they differ, once `first` has the gain."""
    # Different drawings and product shots agree nearly everywhere, so it is the largest difference that counts.
    side = np.minimum(first["size"], second["size"]).min(1)
    leeway = np.where(_is_plain(second), 1, 2)  # a full picture differs from any other by far more
    noise = np.minimum(LEAST_NOISE + leeway * NOISE_OF_A_PIXEL / side, MOST_NOISE)
    is_untouched = first["lossless"] & second["lossless"] & (first["size"] == second["size"]).all(1)
    noise = np.where(is_untouched, np.minimum(noise, side // 64), noise)  # but for an earlier copy's losses

    def difference(name: str, zero: int) -> np.ndarray:
        one, other = (part[name].reshape(len(part), -1).astype(np.float32) - zero for part in (first, second))
        return np.abs(one * np.reshape(gain, (-1, 1)) - other).max(1)

    contrast = np.ptp(second["grey"], axis=(1, 2))  # faint textures would all be within the noise
    return (difference("grey", 0) <= np.minimum(noise, contrast / 3)) & (difference("colour", 128) <= noise / 2 + 2)


def copy_groups(count: int, read: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """A number for each picture, which its copies share. `read` gives the thumbnails at some places."""
    from scipy.sparse import csgraph, csr_array  # a search is not kept waiting for SciPy
    from scipy.spatial import KDTree

    parts = np.array_split(np.arange(count), -(-count // _AT_ONCE))
    outlines = np.concatenate([_outlines(read(part)) for part in parts])
    tree, links = KDTree(outlines), [np.empty((2, 0), np.int64)]
    for part in parts:
        nearest = tree.query(outlines[part], NEIGHBOURS + 1, p=np.inf, distance_upper_bound=OUTLINE_NOISE)[1]
        for others in nearest.T:
            if (pairs := np.stack([part, others])[:, (others < count) & (others != part)]).size:
                links.append(pairs[:, are_alike(read(pairs[0]), read(pairs[1]))])
    ends = np.concatenate(links, axis=1)
    return csgraph.connected_components(csr_array((np.ones(ends.shape[1]), ends), (count, count)), directed=False)[1]


def have_near_duplicate(pictures: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each thumbnail, whether a `known` one is the same photo, even if brightened or slightly cropped."""
    both, count = np.concatenate([pictures, known]), len(pictures)
    groups, hashes = copy_groups(len(both), both.__getitem__), _frequency_hashes(both)
    found = np.isin(groups[:count], groups[count:])
    for part in np.array_split(np.arange(count), -(-count // 256)):
        for place, agreement in zip(part, hashes[part] @ hashes[count:].T, strict=True):
            if len(others := known[agreement >= FREQUENCIES**2 - 2 * MOST_DIFFERING_BITS]):
                own = pictures[[place] * len(others)]
                gain = (others["grey"].mean((1, 2)) + 1) / (own["grey"].mean((1, 2)) + 1)
                # On a plain background the hash sees only the silhouette, which different things share.
                found[place] |= (~(_is_plain(own) & _is_plain(others)) | are_alike(own, others, gain)).any()
    return found


def is_edit(earlier: Traits, later: Traits) -> bool | None:
    """By how they look and when they were taken. A crop and another photo cannot be told apart by looks alone."""
    thumbnails = as_thumbnails([later.thumbnail, earlier.thumbnail])
    if len(thumbnails) == 2 and have_near_duplicate(thumbnails[:1], thumbnails[1:])[0]:
        return True
    return earlier.taken == later.taken if earlier.taken and later.taken else None


def _outlines(thumbnails: np.ndarray) -> np.ndarray:
    """A few means of each, so that a tree finds the pairs that are worth comparing."""
    grey = thumbnails["grey"].reshape(-1, 4, SIDE // 4, 4, SIDE // 4).mean((2, 4), np.float32)
    colour = thumbnails["colour"].reshape(-1, 2, 2, COLOUR_SIDE // 2, 2, COLOUR_SIDE // 2).mean((3, 5), np.float32)
    return np.concatenate([grey.reshape(len(grey), -1), colour.reshape(len(grey), -1)], axis=1)


def _frequency_hashes(thumbnails: np.ndarray) -> np.ndarray:
    """±1 for each low spatial frequency: is it above their median?"""
    waves = np.cos(np.pi / SIDE * np.outer(np.arange(FREQUENCIES), np.arange(SIDE) + 0.5))
    spectra = (waves @ thumbnails["grey"] @ waves.T).reshape(len(thumbnails), -1).round(6)
    return np.where(spectra > np.median(spectra, axis=1, keepdims=True), 1, -1).astype(np.float32)


def _is_plain(thumbnails: np.ndarray) -> np.ndarray:
    shades = np.sort(thumbnails["grey"].reshape(len(thumbnails), -1), kind="stable")  # a radix sort
    run = int(PLAIN_SHARE * SIDE**2)
    return (shades[:, run:] - shades[:, :-run]).min(1) <= 1
