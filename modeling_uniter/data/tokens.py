"""A table's text as token ids, computed once and kept in Arrow."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from ..processing.text_layout import cut_text
from ..runtime.identity import digest
from .arrow_files import cached, collect
from .digests import cell_hashes, table_digest
from .examples import Examples

ROWS_PER_CALL = 25_000
CACHED_FROM_ROWS = 100_000


def column_tokens(
    examples: Examples, tokenizer: PreTrainedTokenizerBase, text_column: str, ids_column: str
) -> pa.ChunkedArray:
    """Ids without special tokens: a list for each row, or a list of lists where the column holds several texts.

    A row's text is tokenised if it has any; otherwise its ids are taken as given.
    """

    key = ("tokens", text_column, tokenizer.name_or_path, len(tokenizer))
    columns = [text_column, ids_column]
    return examples.row_memo(key, lambda: _tokenise(examples.table.select(columns), tokenizer))


def _tokenise(table: pa.Table, tokenizer: PreTrainedTokenizerBase) -> pa.ChunkedArray:
    nested, schema = pa.types.is_list(table[0].type), pa.schema({"tokens": table[1].type})

    def encode(texts: list[Any], given: list[Any]) -> Iterator[object]:
        flat = [cut_text(text) for cell in texts if cell is not None for text in (cell if nested else [cell])]
        bare = {"add_special_tokens": False, "return_attention_mask": False, "return_token_type_ids": False}
        encoded = iter(tokenizer(flat, **bare, verbose=False)["input_ids"] if flat else [])
        for cell, ids in zip(texts, given, strict=True):
            if cell is not None:
                yield [next(encoded) for _ in cell] if nested else next(encoded)
            else:
                yield [_bare(row, tokenizer) for row in ids or []] if nested else _bare(ids or [], tokenizer)

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in tqdm(table.to_batches(ROWS_PER_CALL), "Tokenising", unit="batch", delay=5, leave=False):
            yield pa.record_batch([list(encode(*(column.to_pylist() for column in batch.columns)))], schema)

    if len(table) < CACHED_FROM_ROWS:
        return collect(batches(), schema)["tokens"]
    return cached(digest(table_digest(table), _describe(tokenizer)), batches, schema)["tokens"]


def _describe(tokenizer: PreTrainedTokenizerBase) -> object:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = tokenizer.init_kwargs if backend is None else json.loads(backend.to_str())
    set_by_each_call = ("truncation", "padding")
    lasting = {name: rule for name, rule in rules.items() if name not in set_by_each_call}
    return lasting, sorted(tokenizer.get_vocab().items()), tokenizer.cls_token_id, tokenizer.sep_token_id


def _bare(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    wrapped = len(ids) >= 2 and ids[0] == tokenizer.cls_token_id and ids[-1] == tokenizer.sep_token_id
    return ids[1:-1] if wrapped else ids


def longest_text(tokens: pa.ChunkedArray) -> np.ndarray:
    """For each row, its text's length, or that of the longest of its texts."""
    if not pa.types.is_list(tokens.type.value_type):
        return pc.list_value_length(tokens).to_numpy()
    longest = np.zeros(len(tokens), np.int32)
    np.maximum.at(longest, pc.list_parent_indices(tokens).to_numpy(), longest_text(pc.list_flatten(tokens)))
    return longest


def first_id_beyond(tokens: pa.ChunkedArray, limit: int) -> tuple[int, int] | None:
    """The row and value of the first id that is `limit` or more."""
    inner = pc.list_flatten(tokens)
    if pa.types.is_list(inner.type):
        found = first_id_beyond(inner, limit)
    elif (pc.max(inner).as_py() or 0) < limit:  # a comparison would widen every id to 64 bits
        found = None
    else:
        place = pc.index(pc.greater_equal(inner, limit), True).as_py()
        found = (place, inner[place].as_py())
    return None if found is None else (pc.list_parent_indices(tokens)[found[0]].as_py(), found[1])


def caption_numbers(tokens: pa.ChunkedArray) -> np.ndarray:
    """A number for each row, equal where the model would see the same caption."""
    hashes = cell_hashes(tokens)
    order = hashes.argsort()  # a hash table, or `np.unique`, would take several times the memory
    hashes.sort()
    numbers = np.zeros(len(order), np.int32)
    numbers[order[1:]] = (hashes[1:] != hashes[:-1]).cumsum(dtype=np.int32)
    return numbers
