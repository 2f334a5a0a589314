"""Opening the original's LMDB environments, read-only and without leaving lock files."""

import weakref
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ..runtime.errors import UserError
from ..runtime.extras import extra_module

if TYPE_CHECKING:
    from lmdb import Environment

# The lmdb package refuses to open an environment twice in one process.
_open_environments: weakref.WeakValueDictionary[Path, "Environment"] = weakref.WeakValueDictionary()

DATA_FILE = "data.mdb"
KEYS_PER_VISIT = 256


def open_environment(folder: Path) -> "Environment":
    """It closes when the last reference goes, which also releases the pages that were read."""
    lmdb, folder = extra_module("lmdb", "original"), folder.resolve()
    if (environment := _open_environments.get(folder)) is None:
        try:
            environment = lmdb.open(str(folder), readonly=True, lock=False, readahead=False, create=False)
        except lmdb.Error as error:
            raise UserError(f"{folder} is not a readable LMDB database ({error}). Copy it again.") from error
        # Reading past the end of a mapped file would end the process.
        if (environment.info()["last_pgno"] + 1) * environment.stat()["psize"] > (folder / DATA_FILE).stat().st_size:
            raise UserError(f"{folder / DATA_FILE} is truncated. Copy or download it again.")
        _open_environments[folder] = environment
    return environment


def read_value(environment: "Environment", key: str) -> bytes | None:
    with environment.begin() as transaction:
        return transaction.get(key.encode())


def stored_keys(folder: Path) -> Iterator[str]:
    """Every key in order, without holding the environment open in between."""

    def visit(after: bytes) -> list[bytes]:
        with open_environment(folder).begin() as transaction:
            cursor = transaction.cursor()
            return list(islice(cursor.iternext(values=False), KEYS_PER_VISIT)) if cursor.set_range(after) else []

    keys = visit(b"")
    while keys:
        yield from (key.decode() for key in keys)
        keys = [key for key in visit(keys[-1]) if key != keys[-1]]
