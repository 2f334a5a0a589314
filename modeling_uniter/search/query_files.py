"""Many queries from a file."""

from collections.abc import Mapping

from ..data.columns import TEXT
from ..data.table_files import WORKBOOKS, open_sheets, plain_name, read_cells
from ..data.text_files import unpacked
from ..runtime.errors import UserError
from ..runtime.files import PathLike

QUERY_COLUMNS = (TEXT.name, "query", "queries", *TEXT.aliases)
TABLE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", *WORKBOOKS)


def read_queries(path: PathLike, encoding: str | None = None) -> list[str]:
    """One on each line of plain text, or those in a table's column `text` or `query`."""
    with unpacked(path) as (suffix, _):
        is_table = suffix in TABLE_ENDINGS
    if not is_table:
        queries = [cells[0] for _, cells in read_cells(path, encoding)]
    else:
        sheets = open_sheets(path, set(QUERY_COLUMNS), encoding).values()
        rows = [row for sheet in sheets for _, row in sheet.rows(set(QUERY_COLUMNS)) if isinstance(row, Mapping)]
        columns = {plain_name(column) for row in rows for column in row}
        if (name := next((name for name in QUERY_COLUMNS if name in columns), None)) is None:
            raise UserError(
                f"{path} has no column `text` or `query`. Add that header, or save one on each line as .txt."
            )
        cells = (cell for row in rows for column, cell in row.items() if plain_name(column) == name)
        queries = [str(cell) for cell in cells if cell is not None]
    if not (queries := [" ".join(query.split()) for query in queries if query.strip()]):
        raise UserError(f"{path} holds no queries. Put one on each line.")
    return queries
