"""Many queries from a file."""

from ..data.columns import TEXT
from ..data.list_files import read_list
from ..runtime.errors import UserError
from ..runtime.files import PathLike

QUERY_COLUMNS = (TEXT.name, "query", "queries", *TEXT.aliases)


def read_queries(path: PathLike, encoding: str | None = None) -> list[str]:
    """One on each line of plain text, or those in a table's column `text` or `query`."""
    written = read_list(path, QUERY_COLUMNS, encoding, of_names=False)
    if not (queries := [" ".join(query.split()) for query in written if query]):
        raise UserError(f"{path} holds no queries. Put one on each line.")
    return queries
