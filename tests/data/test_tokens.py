import pyarrow as pa
from support import run_python

from modeling_uniter.tasks.collator import first_id_beyond

PEAK_OF_A_CHECK = """
import numpy as np, pyarrow as pa
from modeling_uniter.tasks.collator import first_id_beyond
rows = pa.ListArray.from_arrays(np.arange(0, 1_000_001, 10, np.int32), np.ones(1_000_000, np.int32))
assert first_id_beyond(pa.chunked_array([rows] * 4), 2) is None
print(pa.default_memory_pool().max_memory())
"""


def test_the_first_id_beyond_the_vocabulary_is_found_with_its_row():
    tokens = pa.chunked_array([[[1, 2], []], [[3], [4, 9, 11]]], pa.list_(pa.int32()))
    assert [first_id_beyond(tokens, limit) for limit in (3, 9, 12)] == [(2, 3), (3, 9), None]
    assert first_id_beyond(tokens.slice(1, 1), 1) is None


def test_checking_ids_copies_none():
    assert int(run_python("-c", PEAK_OF_A_CHECK)) < 1_000_000
