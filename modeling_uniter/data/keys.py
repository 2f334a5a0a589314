"""Matching what a table calls a photo to the key that it has in a store or folder."""

import logging
from collections.abc import Iterable
from itertools import islice
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

logger = logging.getLogger(__name__)

MOST_COMPARED = 200_000
_NUMERIC_ID = r"^0*(?P<number>\d+)(?:\.0)?$"
_NUMBERED_FILE = r"(?:^|[/_])0*(?P<number>\d+)(?:\.[A-Za-z]\w*)?$"


def with_numbers_resolved(named: pa.Array, known: pa.Array | pa.ChunkedArray) -> pa.Array:
    """`named`, with each numeric id that is no key replaced by the only key whose file has that number.

    So 139 finds `000000000139.jpg` or `val/COCO_val2014_000000000139.jpg`. If two files have it, it finds neither.
    """
    ids = pc.struct_field(pc.extract_regex(named, _NUMERIC_ID), "number")
    if ids.null_count == len(ids):
        return named
    numbers = pc.struct_field(pc.extract_regex(known, _NUMBERED_FILE), "number")
    files = pa.table({"number": numbers, "key": known}).drop_null().group_by("number")
    single = files.aggregate([("key", "count"), ("key", "min")]).filter(pc.field("key_count") == 1)
    found = single["key_min"].combine_chunks().take(pc.index_in(ids, single["number"]))
    resolved = pc.if_else(pc.is_in(named, known), named, pc.coalesce(found, named))
    if (place := pc.index(pc.not_equal(resolved, named), True).as_py()) >= 0:
        logger.info("Reading numeric ids as file numbers: %s is %s.", named[place], resolved[place])
    return resolved


def missing_image_advice(key: str, keys: Iterable[str]) -> str:
    def essence(name: str) -> str:
        stem = PurePosixPath(name).stem.casefold()
        return (stem.rpartition("_")[2] if key.isdigit() else stem).lstrip("0")

    wanted = essence(key)
    if similar := list(islice((known for known in islice(keys, MOST_COMPARED) if essence(known) == wanted), 2)):
        guesses = " or ".join(f"'{known}'" for known in similar)
        return f"Did you mean {guesses}? A key is the photo's path inside its folder or archive, exactly as there."
    return f"Keys look like '{next(iter(keys), '')}'. Extract the missing photos, or remove their rows."
