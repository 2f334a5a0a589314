"""`uniter evaluate` as a function, with the interval between two models and the page of mistakes."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import stats

from ..data.examples import Examples
from ..data.keys import stores_in
from ..data.photos import PhotoFinder
from ..data.table_photos import Photos, is_index, places_of
from ..data.tables import Column, Table, TableSource, as_list, as_tables, is_embedded, parse_text
from ..processing.extractor_base import Device
from ..runtime.errors import UserError
from ..runtime.files import OwnedFile, PathLike
from ..runtime.processes import on_main
from ..tasks.referring import photo_sizes
from ..tasks.running import EVALUATION_TOKENS
from ..tasks.task import Judgement, Metrics
from .answering import Labels, TableJob
from .opening import Model, RegionsLike
from .pages import Mark, card, cards, note, page_file, picture_or_reason, scrolling, shortened, table, write_page

Groups = dict[tuple[str, int], str | None]  # a column's cells as text, by table and row

RESAMPLES, RESAMPLES_AT_ONCE = 1000, 50
MOST_MISTAKES, MOST_CONFUSED, MOST_CLASSES = 48, 40, 300
OTHERS, GROUP = "(others)", "group_value"


def paired_difference(first: Judgement, second: Judgement, photos: np.ndarray) -> dict[str, dict[str, float]]:
    """The first's figures minus the second's, with SciPy's percentile bootstrap. `photos` has each example's photo."""
    from sklearn import config_context

    distinct, photo_of_row = np.unique(photos, return_inverse=True)
    if len(distinct) < 2 or len(first.credit) != len(second.credit):
        raise UserError("An interval needs at least two photos, and both models must read the same rows.")
    rows = np.arange(len(photos))

    def differences(drawn: np.ndarray) -> dict[str, float]:
        indices = rows.repeat(np.bincount(drawn, minlength=len(distinct))[photo_of_row])
        ours, theirs = first.figures(indices), second.figures(indices)
        return {name: ours[name] - theirs[name] for name in ours if name in theirs}

    values = differences(every := np.arange(len(distinct)))
    with config_context(skip_parameter_validation=True, assume_finite=True):
        interval = stats.bootstrap(
            (every,),
            lambda drawn: np.array(list(differences(drawn).values())),
            n_resamples=RESAMPLES,
            batch=RESAMPLES_AT_ONCE,
            vectorized=False,
            method="percentile",
            rng=0,
        ).confidence_interval
    bounds = zip(values.items(), np.ravel(interval.low).tolist(), np.ravel(interval.high).tolist(), strict=True)
    return {name: {"value": float(value), "low": low, "high": high} for (name, value), low, high in bounds}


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
    from sklearn.metrics import precision_recall_fscore_support
    from sklearn.preprocessing import MultiLabelBinarizer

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
    from sklearn.metrics import confusion_matrix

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
    details = {role: "nothing" if cell == [] else cell for role, cell in (("predicted", given), ("true", truth))}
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
    stores = [store for store in stores_in(examples.regions) if any(key in store for key in keys)]
    beside = ["", *(os.path.dirname(one.name) for one in job.tables)]
    folders = [place for place in places_of(images or ()) if not is_index(place)]
    with PhotoFinder([store.photo_sources for store in stores], folders, beside) as finder:
        yield lambda key: held.get(key) or finder.read(key)


def evaluate_model(
    model: Model,
    data: TableSource,
    *,
    regions: RegionsLike = None,
    extra_regions: RegionsLike = None,
    images: Photos | None = None,
    task: str | None = None,
    labels: Labels | None = None,
    template: str | None = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    list_separator: str | None = None,
    group_by: str | None = None,
    html: PathLike | None = None,
    against: Model | None = None,
    against_regions: RegionsLike = None,
    shuffle_images: bool = False,
    batch_tokens: int = EVALUATION_TOKENS,
    max_regions: int | None = None,
    bf16: bool = False,
    device: Device = None,
    runtime: str | None = None,
    **settings: object,
) -> Metrics:
    """The task's metrics. If some photos cannot be read, their rows are left out and `skipped` names them.

    Args:
        model: A checkpoint, an adapter, an ONNX export, or the pair that `load_model` returns.
        data, regions, extra_regions, columns, encoding, list_separator: As for `load_examples`.
        images: Folders or archives of photos to extract, or indexes, in place of `regions`. With both, they are only
            for `html`.
        task: By default the checkpoint's own; `retrieval` scores a pre-trained checkpoint zero-shot.
        labels: Class names, or a file of them. A model that matches texts to photos then classifies by them alone.
        template: The sentence that each of them is put into; by default "a photo of {}".
        split: The splits to score, or "all". Of several, the default is the validation split, or else the test split.
        group_by: A column. `groups` then has the metrics and `count` of the rows of each of its values.
        html: A file for a page of the scores, by group and by class, and of the most confident mistakes.
        against: Another model for the task. `against` then has its metrics, and `difference` has this model's minus
            those, each as `value` with `low` and `high`: a paired 95% interval over photos.
        against_regions: Its regions, if it reads other features than `regions`.
        shuffle_images: Give every example another photo, to show how much of the score depends on the photos.
        batch_tokens: The padded tokens in a batch.
        max_regions: Use only each photo's first, most confident, detected regions.
        bf16: Compute matrix products in bfloat16, which is faster only on hardware that has it.
        device: Such as "cpu", "cuda:1" or "mps". By default a CUDA device if there is one, else the CPU; a model that
            is loaded already stays where it is.
        runtime: "torch" keeps the towers and the detector on PyTorch. By default whichever is faster.
        settings: The task's settings that shape batches, such as pre-training's `objectives`, and retrieval's
            `all_pairs=True`, which scores every pair jointly even if the checkpoint has a shortlist.
    """
    if images and regions and html is None:
        raise UserError("Give --regions or --images, not both.")
    if against_regions and against is None:
        raise UserError("--against-regions goes with --against.")
    page = None if html is None else page_file(html, "evaluate", [data])
    how = labels, template, encoding, batch_tokens, max_regions, bf16, device, runtime, settings
    job = TableJob(model, task, *how)
    rival = against and TableJob(against, job.task.name, *how)
    tables = as_tables(data, split, columns, "evaluation", encoding, list_separator)
    rows = job.read(tables)
    groups = None if group_by is None else _groups_of_rows(job.tables, group_by)
    job.task.require_targets(rows)

    def shown(part: Examples) -> Examples:
        return part.with_shuffled_photos() if shuffle_images else part

    with job.tied(rows, regions, extra_regions, images) as (_, examples):
        job.task.check(job.collator, examples, targets=True)
        if page or rival:
            metrics, judged = job.run(job.task.review, shown(examples))
        else:
            metrics = job.run(job.task.evaluate, shown(examples))
        for value, part in () if groups is None else _by_group(examples, groups).items():
            scores = job.run(job.task.evaluate, shown(part) if len(part.keys) > 1 else part)
            metrics.setdefault("groups", {})[value] = scores | {"count": len(part)}
        if rival:
            with rival.tied(rival.read(tables), against_regions or regions, extra_regions, images) as (_, same):
                rival.task.check(rival.collator, same, targets=True)
                metrics["against"], other = rival.run(rival.task.review, shown(same))
            metrics["difference"] = paired_difference(judged, other, examples.photo_hashes[examples.photos[:, 0]])
        if job.skipped:
            metrics["skipped"] = list(job.skipped)
        if page:
            name = os.fspath(model) if isinstance(model, str | os.PathLike) else job.network.name_or_path
            on_main(lambda: write_mistakes(page, name, metrics, judged, shown(examples), job, images))
    return metrics


def _groups_of_rows(tables: Sequence[Table], column: str) -> Groups:
    groups: Groups = {}
    for given in tables:
        if not given.has(column):
            raise UserError(f"{given.name} has no column `{column}` to group by. It has: {', '.join(given.header)}.")
        read = given.changed(columns={GROUP: column}).read([Column(GROUP, pa.string(), _parse_group)])
        groups |= {(row["source"], row["row"]): row[GROUP] for row in read.to_pylist()}
    return groups


def _by_group(examples: Examples, groups: Groups) -> dict[str, Examples]:
    members = defaultdict(list)
    for index, place in enumerate(zip(examples.each("source"), examples.each("row"), strict=True)):
        members[groups.get(place) or ""].append(index)
    return {value: examples.select(members[value]) for value in sorted(members)}


def _parse_group(cell: object) -> str:
    return ", ".join(map(str, items)) if (items := as_list(cell)) is not None else parse_text(cell)
