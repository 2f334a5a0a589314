"""Many queries from a file."""

from ..data.columns import TEXT
from ..data.table_files import WORKBOOKS, plain_name, read_cells
from ..data.tables import Table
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
        tables = (Table(path, "all", {TEXT.name: name}, encoding=encoding) for name in QUERY_COLUMNS)
        table = next((table for table in tables if table.has(table.columns[TEXT.name])), None)
        if table is None:
            raise UserError(
                f"{path} has no column `text` or `query`. Add that header, or save one on each line as .txt."
            )
        name = table.columns[TEXT.name]
        cells = (cell for _, row in table.rows() for column, cell in row.items() if plain_name(column) == name)
        queries = [str(cell) for cell in cells if cell is not None]
    if not (queries := [query.strip() for query in queries if query.strip()]):
        raise UserError(f"{path} holds no queries. Put one on each line.")
    return queries
