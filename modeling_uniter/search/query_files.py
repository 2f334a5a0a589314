"""Many queries from a file."""

from ..data.columns import TEXT
from ..data.list_files import read_column
from ..data.table_files import WORKBOOKS, read_cells
from ..data.text_files import unpacked
from ..runtime.errors import UserError
from ..runtime.files import PathLike

QUERY_COLUMNS = (TEXT.name, "query", "queries", *TEXT.aliases)
TABLE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", *WORKBOOKS)


def read_queries(path: PathLike, encoding: str | None = None) -> list[str]:
    """One on each line of plain text, or those in a table's column `text` or `query`."""
    with unpacked(path) as (suffix, _):
        is_table = suffix in TABLE_ENDINGS
    if is_table:
        queries = read_column(path, QUERY_COLUMNS, encoding)
    else:
        queries = [cells[0] for _, cells in read_cells(path, encoding)]
    if not (queries := [" ".join(query.split()) for query in queries if query.strip()]):
        raise UserError(f"{path} holds no queries. Put one on each line.")
    return queries
