"""VQA's list of answers, from wherever and however it was saved."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..data.list_files import read_names
from ..data.text_files import json_document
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
    return read_names(path, HEADERS, encoding)


def respelled(answers: Sequence[str], given: Counter[str]) -> list[str]:
    """As the table spells them: the official scorer gives `Red` nothing where every annotator wrote `red`."""
    spellings = {plain_label(answer): answer for answer, _ in reversed(given.most_common())}
    alike = Counter(map(plain_label, answers))
    return [
        answer if answer in given or alike[plain_label(answer)] > 1 else spellings.get(plain_label(answer), answer)
        for answer in answers
    ]
