"""VQA's list of answers, from wherever and however it was saved."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..data.list_files import in_index_order, read_list
from ..runtime.errors import UserError
from .labels import plain_label

HEADERS = ("answer", "answers", "answer_text")


def read_answer_list(source: object, encoding: str | None = None) -> list[str]:
    """Answers in index order, from a list, an answer → index map, a file of one of those, or a run folder."""
    name = "The answer list"
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if path.is_dir():
            path = next(path.glob("ans2label.json"), path / "ckpt" / "ans2label.json")
        name, source = str(path), read_list(path, HEADERS, encoding)
    if isinstance(source, Mapping) and (source := in_index_order(source)) is None:
        raise UserError(f"{name} must map answers to the indices from 0, each once.")
    if not isinstance(source, list | tuple) or not source or not all(type(a) in (str, int) for a in source):
        raise UserError(f"{name} must hold a list of answers, or a map from answer to index.")
    answers = list(map(str, source))
    if repeated := [answer for answer, count in Counter(answers).items() if count > 1]:
        raise UserError(f"{name} has the answer '{repeated[0]}' twice. Remove one.")
    return answers


def respelled(answers: Sequence[str], given: Counter[str]) -> list[str]:
    """As the table spells them: the official scorer gives `Red` nothing where every annotator wrote `red`."""
    spellings = {plain_label(answer): answer for answer, _ in reversed(given.most_common())}
    alike = Counter(map(plain_label, answers))
    return [
        answer if answer in given or alike[plain_label(answer)] > 1 else spellings.get(plain_label(answer), answer)
        for answer in answers
    ]
