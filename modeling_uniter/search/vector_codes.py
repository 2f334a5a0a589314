"""A large shelf's vectors in a few bits each, which FAISS scans in place of the vectors themselves.

A graph or an inverted file would visit fewer, but texts lie far from every photo, and those lose their way.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn import functional

from ..data.shards import Shard

# On macOS, FAISS and PyTorch each bring an OpenMP library, and a process that starts both is aborted.
CODED_FROM = sys.maxsize if sys.platform == "darwin" else 50_000
MOST_PARTS, BITS = 256, 4  # FAISS adds the parts' scores up in 16 bits
TRAINING_ROWS = 4096


def is_worth_coding(rows: int) -> bool:
    return rows >= CODED_FROM


def coded(shards: Sequence[torch.Tensor]) -> pa.Table:
    """One `code` for each row, with the centroids in the schema."""
    index, every = _product_index(shards[0].shape[1]), max(sum(map(len, shards)) // TRAINING_ROWS, 1)
    index.pq.cp.min_points_per_centroid = 1  # or it warns, once for each part
    index.train(_padded(torch.cat([vectors[::every] for vectors in shards]), index.d))
    parts = (index.sa_encode(_padded(vectors, index.d)).ravel() for vectors in shards)
    codes = pa.chunked_array(pa.FixedSizeListArray.from_arrays(part, index.code_size) for part in parts)
    return pa.table({"code": codes}, metadata={"centroids": _faiss().vector_to_array(index.pq.centroids).tobytes()})


class CodeScanner:
    """It is built from plain arrays. FAISS's own files are not read, since its reader trusts them."""

    def __init__(self, codes: Shard, width: int) -> None:
        faiss, index = _faiss(), _product_index(width)
        codes.check()
        centroids = np.frombuffer(codes.table.schema.metadata[b"centroids"], np.float32).reshape(index.d << BITS)
        faiss.copy_array_to_vector(centroids, index.pq.centroids)
        index.is_trained = True
        for chunk in codes.table["code"].chunks:
            index.add_sa_codes(chunk.flatten().to_numpy().reshape(len(chunk), index.code_size))
        self._index = faiss.IndexPQFastScan(index)
        self._index.orig_codes = None  # it points into `index`
        codes.release()

    def leaders(self, query: torch.Tensor, count: int) -> np.ndarray:
        """The rows whose codes score best, in the order of the shelf."""
        rows = self._index.search(_padded(query[None], self._index.d), min(count, self._index.ntotal))[1][0]
        return np.sort(rows[rows >= 0])


def _faiss() -> Any:
    import faiss  # a small index is not kept waiting for it

    return faiss


def _product_index(width: int) -> Any:
    part = -(-width // MOST_PARTS)
    parts = -(-width // (2 * part)) * 2
    return _faiss().IndexPQ(parts * part, parts, BITS, _faiss().METRIC_INNER_PRODUCT)


def _padded(vectors: torch.Tensor, width: int) -> np.ndarray:
    return functional.pad(vectors.float(), (0, width - vectors.shape[1])).numpy()
