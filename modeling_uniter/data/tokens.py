"""A table's text as token ids, computed once and kept in Arrow."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .examples import Examples

ROWS_PER_CALL = 10_000


def column_tokens(examples: Examples, tokenizer: Any, text_column: str, ids_column: str) -> pa.ChunkedArray:
    """Ids without special tokens: a list for each row, or a list of lists where the column holds several texts.

    A row's text is tokenised if it has any; otherwise its ids are taken as given.
    """

    def compute() -> pa.ChunkedArray:
        table = examples.table.select([text_column, ids_column])
        nested = pa.types.is_list(table[text_column].type)
        chunks = []
        for batch in table.to_batches(ROWS_PER_CALL):
            texts, given = (column.to_pylist() for column in batch.columns)
            flat = [text for cell in texts if cell is not None for text in (cell if nested else [cell])]
            encoded = iter(tokenizer(flat, add_special_tokens=False, verbose=False)["input_ids"] if flat else [])
            rows: list[Any] = []
            for cell, ids in zip(texts, given, strict=True):
                if cell is not None:
                    rows.append([next(encoded) for _ in cell] if nested else next(encoded))
                else:
                    rows.append([_bare(row, tokenizer) for row in ids or []] if nested else _bare(ids or [], tokenizer))
            chunks.append(pa.array(rows, table[ids_column].type))
        return pa.chunked_array([pa.concat_arrays(chunks)])

    return examples.memo(("tokens", text_column, tokenizer.name_or_path, len(tokenizer)), compute)


def _bare(ids: list[int], tokenizer: Any) -> list[int]:
    wrapped = len(ids) >= 2 and ids[0] == tokenizer.cls_token_id and ids[-1] == tokenizer.sep_token_id
    return ids[1:-1] if wrapped else ids


def longest_text(tokens: pa.ChunkedArray) -> np.ndarray:
    """For each row, its text's length, or that of the longest of its texts."""
    if not pa.types.is_list(tokens.type.value_type):
        return pc.list_value_length(tokens).to_numpy().astype(np.int64)
    longest = np.zeros(len(tokens), np.int64)
    np.maximum.at(longest, pc.list_parent_indices(tokens).to_numpy(), longest_text(pc.list_flatten(tokens)))
    return longest


def first_id_beyond(tokens: pa.ChunkedArray, limit: int) -> tuple[int, int] | None:
    """The row and value of the first id that is `limit` or more."""
    inner = pc.list_flatten(tokens)
    if pa.types.is_list(inner.type):
        found = first_id_beyond(inner, limit)
    else:
        place = pc.index(pc.greater_equal(inner, limit), True).as_py()
        found = None if place < 0 else (place, inner[place].as_py())
    return None if found is None else (pc.list_parent_indices(tokens)[found[0]].as_py(), found[1])


def caption_numbers(tokens: pa.ChunkedArray) -> np.ndarray:
    """A number for each row, equal where the model would see the same caption."""
    spelled = pc.binary_join(tokens.cast(pa.list_(pa.large_string())), pa.scalar(" ", pa.large_string()))
    return spelled.combine_chunks().dictionary_encode().indices.to_numpy()
