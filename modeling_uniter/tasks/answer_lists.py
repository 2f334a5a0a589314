"""VQA's list of answers, from wherever and however it was saved."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..data.columns import parse_text
from ..data.table_files import DELIMITERS, MOST_TITLE_LINES, is_empty, open_sheets, plain_name, read_cells
from ..data.text_files import json_document
from ..runtime.errors import UserError
from .labels import plain_label

HEADERS = ("answer", "answers", "answer_text")
FIRST_ROW_HEADERS = (*HEADERS, "name", "label", "labels", "class")  # further down, these are answers


def read_answer_list(source: object, encoding: str | None = None) -> list[str]:
    """Answers in index order, from a list, an answer → index map, a file of one of those, or a run folder."""
    name = "The answer list"
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if path.is_dir():
            path = next(path.glob("ans2label.json"), path / "ckpt" / "ans2label.json")
        name, source = str(path), _read_file(path, encoding)
    if isinstance(source, Mapping):
        indices = set(map(str, range(len(source))))
        if set(map(str, source.values())) == indices:
            source = [answer for answer, _ in sorted(source.items(), key=lambda entry: int(entry[1]))]
        elif set(map(str, source)) == indices:
            source = [source[index] for index in sorted(source, key=int)]
        else:
            raise UserError(f"{name} must map answers to the indices 0 to {len(source) - 1}, each once.")
    if not isinstance(source, list | tuple) or not source or not all(type(a) in (str, int) for a in source):
        raise UserError(f"{name} must hold a list of answers, or a map from answer to index.")
    answers = list(map(str, source))
    if repeated := [answer for answer, count in Counter(answers).items() if count > 1]:
        raise UserError(f"{name} has the answer '{repeated[0]}' twice. Remove one.")
    return answers


def _read_file(path: Path, encoding: str | None) -> object:
    if ".json" in map(str.lower, path.suffixes[-2:]):
        return json_document(path, encoding)
    rows = [list(map(parse_text, cells)) for _, cells in read_cells(path, encoding) if not all(map(is_empty, cells))]
    for place, row in enumerate(rows[:MOST_TITLE_LINES]):
        names = [plain_name(name.strip('"')) for cell in row for name in re.split(f"[{DELIMITERS}]", cell)]
        if header := next((name for name in (HEADERS if place else FIRST_ROW_HEADERS) if name in names), None):
            return _column(path, encoding, header) if any(names[1:]) else _first_cells(rows[place + 1 :], path)
    is_numbered = bool(rows) and len(rows[0]) == 2 and not rows[0][0]  # as pandas saves a column
    return _first_cells([row[1:] for row in rows[1:]] if is_numbered else rows, path)


def _column(path: Path, encoding: str | None, header: str) -> list[str]:
    rows = next(iter(open_sheets(path, [header], encoding).values())).rows([header])
    cells = (cell for _, row in rows for name, cell in row.items() if plain_name(name) == header)
    return [parse_text(cell) for cell in cells if not is_empty(cell)]


def _first_cells(rows: list[list[str]], path: Path) -> list[str]:
    if wide := next((row for row in rows if any(row[1:])), None):
        raise UserError(f"{path} has several columns, as in {wide!r:.80}. Give the one to take the header `answer`.")
    return [row[0] for row in rows]


def respelled(answers: Sequence[str], given: Counter[str]) -> list[str]:
    """As the table spells them: the official scorer gives `Red` nothing where every annotator wrote `red`."""
    spellings = {plain_label(answer): answer for answer, _ in reversed(given.most_common())}
    alike = Counter(map(plain_label, answers))
    return [
        answer if answer in given or alike[plain_label(answer)] > 1 else spellings.get(plain_label(answer), answer)
        for answer in answers
    ]
