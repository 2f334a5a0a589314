"""`uniter evaluate --html`: the scores, where they are lost, and the most confident mistakes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

from ..data.columns import is_embedded
from ..data.examples import Examples
from ..data.photo_finder import PhotoFinder
from ..data.photo_sources import PhotoSources
from ..data.table_photos import Photos
from ..runtime.outputs import OwnedFile
from ..tasks.judgement import Judgement
from ..tasks.referring import photo_sizes
from ..tasks.task import Metrics
from .pages import Mark, card, cards, note, picture_or_reason, scrolling, shortened, table, write_page
from .table_job import TableJob

MOST_MISTAKES, MOST_CONFUSED, MOST_CLASSES = 48, 40, 300
OTHERS = "(others)"


def write_mistakes(
    file: OwnedFile,
    model: str,
    metrics: Metrics,
    judged: Judgement,
    examples: Examples,
    job: TableJob,
    images: Photos | None,
) -> None:
    wrong = judged.mistakes()
    sections = dict(_scores(metrics)) | (dict(_by_class(judged)) if judged.has_classes else {})
    shown = wrong[:MOST_MISTAKES]
    keys = set(examples.keys.take(examples.photos[shown].ravel()).to_pylist())
    keys |= {str(judged.given[index]) for index in shown if judged.has_photos}
    with _photos(keys, examples, job, images) as read:
        items = cards(_mistake(index, judged, examples, read) for index in shown)
    heading = f"The most confident mistakes: {len(shown)} of {len(wrong):,}"
    sections[heading] = items if len(wrong) else note("There is no mistake to show.")
    tables = ", ".join(Path(one.name).name for one in job.tables)
    summary = f"<p>{shortened(tables)}: {len(examples):,} examples on {len(examples.keys):,} photos.</p>"
    body = "\n".join(f"<h2>{title}</h2>{content}" for title, content in sections.items())
    write_page(file, f"Scores and mistakes of {Path(model).name}", summary + body)


def _scores(metrics: Metrics) -> Iterator[tuple[str, str]]:
    plain = {name: value for name, value in metrics.items() if not isinstance(value, Mapping)}
    yield "Scores", table(["Metric", "Value"], plain.items())
    if difference := metrics.get("difference"):
        rows = (
            [name, plain.get(name), metrics["against"].get(name), *its.values()] for name, its in difference.items()
        )
        yield "Against the other model", table(["Metric", "This", "Other", "Difference", "95% from", "to"], rows)
    if groups := metrics.get("groups"):
        names = list(dict.fromkeys(name for scores in groups.values() for name in scores))
        yield "By group", table(["Group", *names], ([value, *map(its.get, names)] for value, its in groups.items()))


def _by_class(judged: Judgement) -> Iterator[tuple[str, str]]:
    truth, given = ([_names(cell) for cell in side] for side in (judged.truth, judged.given))
    counts = Counter(name for names in truth for name in names)
    counts.update(dict.fromkeys((name for names in given for name in names), 0))
    classes = [name for name, _ in counts.most_common()]
    # A class that no row has, since scikit-learn would take a single column for two classes.
    encoder = MultiLabelBinarizer(classes=[*classes, None], sparse_output=True)
    *shares, _ = precision_recall_fscore_support(*map(encoder.fit_transform, (truth, given)), zero_division=0)
    rows = (
        [name, counts[name], *(100 * row).tolist()]
        for name, row in zip(classes[:MOST_CLASSES], np.transpose(shares), strict=False)
    )
    yield "By class", table(["Class", "Examples", "Precision", "Recall", "F1"], rows)
    if not isinstance(judged.truth[0], list):
        yield "Confusion matrix", _confusion([names[0] for names in truth], [names[0] for names in given], classes)


def _names(cell: object) -> list[str]:
    return list(map(str, cell)) if isinstance(cell, list) else [str(cell)]


def _confusion(truth: Sequence[str], given: Sequence[str], classes: Sequence[str]) -> str:
    places = {name: place for place, name in enumerate(classes[:MOST_CONFUSED])}
    names = [*places, *[OTHERS] * (len(classes) > MOST_CONFUSED)]
    sides = ([places.get(name, MOST_CONFUSED) for name in side] for side in (truth, given))
    matrix, lines = confusion_matrix(*sides, labels=range(len(names) + 1))[:-1, :-1], []
    for place, (name, row) in enumerate(zip(names, matrix.tolist(), strict=True)):
        kinds, total = ("right" if column == place else "wrong" for column in range(len(row))), max(sum(row), 1)
        cells = (
            f'<td class="{kind}" style="--share:{n / total:.2f}">{n}</td>' for kind, n in zip(kinds, row, strict=True)
        )
        lines.append(f'<tr><th scope="row">{shortened(name)}</th>{"".join(cells)}</tr>')
    head = "".join(f'<th scope="col">{shortened(name)}</th>' for name in names)
    return f'<div class="confusion">{scrolling(f"<tr><td>True ↓ Predicted →</td>{head}</tr>" + "".join(lines))}</div>'


def _mistake(index: int, judged: Judgement, examples: Examples, read: Callable[[str], bytes]) -> str:
    (row,), keys = examples.rows([index]), examples.keys.take(examples.photos[index]).to_pylist()
    given: Any = judged.given[index]
    truth: Any = judged.truth[index]
    details = (
        {"predicted": given or "nothing", "true": truth or "nothing"}
        if isinstance(given, list)
        else {"predicted": given, "true": truth}
    )
    if judged.has_boxes:
        marks, (width, height) = [Mark(given, "predicted"), Mark(truth, "true")], photo_sizes(examples)[index]
        pictures, details = picture_or_reason(read, keys[0], marks, (width, height)), {}
    elif judged.has_photos:
        pictures = "".join(
            picture_or_reason(read, str(key), [Mark((0, 0, 1, 1), role)], (1, 1)) for role, key in details.items()
        )
    else:
        pictures = "".join(picture_or_reason(read, key) for key in keys)
    details |= {"confidence": f"{judged.confidence[index]:.3g}", "photo": keys, "row": row["row"]}
    return card(pictures, row.get("text") or "", details)


@contextmanager
def _photos(
    keys: Collection[str], examples: Examples, job: TableJob, images: Photos | None
) -> Iterator[Callable[[str], bytes]]:
    """They are in the table itself, in `images`, where their store found them, or at the paths that name them."""
    held = {}
    if any(map(is_embedded, keys)):
        held = {key: content for one in job.tables for key, content in one.pictures(job.task.columns) if key in keys}
    origins = examples.regions.origins()
    stores = {Path(origins[key].removesuffix(f"/{key}")).parent for key in keys if key in origins}
    beside = [Path(), *(Path(one.name).parent for one in job.tables)]
    with PhotoFinder(list(map(PhotoSources, stores)), images) as finder:

        def read(key: str) -> bytes:
            try:
                return held.get(key) or finder.read(key)
            except FileNotFoundError:
                if file := next((folder / key for folder in beside if (folder / key).is_file()), None):
                    return file.read_bytes()
                raise

        yield read
