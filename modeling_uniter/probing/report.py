"""A probing folder: each probe's study, each backbone's result, and their report as JSON, tables and a page."""

import base64
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from html import escape
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from PIL import Image

from ..data.digests import table_digest
from ..data.photos import PhotoReaders
from ..inference.pages import PAGE as FRAME
from ..inference.pages import STYLE, data_url, scrolling
from ..processing.photo import read_photo
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import OwnedFolder, PathLike, changed_parts, digest, json_text, read_json
from ..training.reporting import ResultTable, Spread, spread, write_tables
from ..training.run_folder import STATE_FILES, options_identity, remove_states
from .probe import Probe, Samples, Scores

OWNER = "probe"
STUDY, RESULT, REPORT, PAGE = "study.json", "result.json", "report.json", "report.html"
TABLES, PLOT = ("report.csv", "report.tex"), "report.png"
PAGE_TITLE = "Semantics against localization"
PHOTOS = "the photos"  # among a study's settings
_STATE_FILES = rf"{STATE_FILES}|training_args\.bin"
Spreads = dict[str, dict[str, Spread]]  # by backbone, and then by score

HEADLINES = (
    *(("objects", "accuracy"), ("attributes", "map"), ("instances", "box_map"), ("instances", "mask_map")),
    *(("instances", "foreground_map"), ("parts", "miou"), ("parts", "foreground_miou")),
)
THUMBNAIL = (256, 256)
MARKERS = "osD^vP<X>*"
OWN_STYLE = """.results .samples :is(th, td) { text-align: left; vertical-align: top }
.samples th, .samples small { max-width: 256px }
.plot { margin-top: 1rem; max-width: 100% }
"""
LEGEND = """<p>Frozen backbones under small heads. Scores are in percent, ± the standard deviation over any seeds.
The best of each column is bold.</p>"""


class Result(TypedDict):
    backbone: str
    run: str
    scores: Scores
    samples: list[str]
    seed: NotRequired[int]  # if it is one of several


def backbone_folder(backbone: str, seed: int | None = None) -> str:
    name = f"{re.sub(r'[^A-Za-z0-9]+', '-', backbone).strip('-')[-60:]}-{digest(backbone)[:6]}"
    return name if seed is None else f"{name}-seed-{seed}"


class ProbeFolder(OwnedFolder):
    def __init__(self, path: PathLike, probes: Iterable[str]) -> None:
        super().__init__(path, OWNER)
        self.probes = list(probes)

    def adopt_unrecorded(self) -> None:
        for probe in self.probes:
            if _fields_of(self.path / probe / STUDY) == {"settings", "classes", "sample"}:
                self.adopt(f"{probe}/{STUDY}", partial(self._adopted_files, self.path / probe))

    def _adopted_files(self, probe: Path) -> Iterator[str]:
        for head in probe.glob("*/head-*/"):
            states = (file for file in head.glob("checkpoint-*/*") if re.fullmatch(_STATE_FILES, file.name))
            OwnedFolder(head, OWNER).claim(*(file.relative_to(head).as_posix() for file in states))
        results = [file for file in probe.glob(f"*/{RESULT}") if _fields_of(file) == Result.__required_keys__]
        for file in [*results, *probe.glob("sample-?.*"), *probe.glob("*/sample-?.*")]:
            yield file.relative_to(self.path).as_posix()
        if (reported := _fields_of(self.path / REPORT)) and reported <= set(self.probes):
            yield REPORT
        if (self.path / PAGE).is_file() and f"<title>{PAGE_TITLE}".encode() in (self.path / PAGE).read_bytes():
            yield PAGE

    def require_room(self, probes: Sequence[str], backbones: Sequence[str], seeds: Sequence[int | None]) -> None:
        names = [STUDY, *(f"{backbone_folder(backbone, seed)}/{RESULT}" for backbone in backbones for seed in seeds)]
        self.require_free([REPORT, PAGE, *TABLES, PLOT, *(f"{probe}/{name}" for probe in probes for name in names)])

    def study(self, probe: str) -> dict[str, Any]:
        return read_json(self.path / probe / STUDY)

    def results(self, probe: str) -> dict[Path, Result]:
        """By each backbone's folder."""
        names = [name for name in sorted(self.recorded_files(probe)) if name.endswith(RESULT) and self.owns(name)]
        return {(self.path / name).parent: read_json(self.path / name) for name in names}

    def begin(self, task: Probe, plan: Mapping[str, object], photos: str, overwrite: bool) -> None:
        """One folder's backbones are compared, so all of them must have had the same data and options."""
        probe, parts = task.name, {"train": task.train, "validation": task.validation}
        tables = [table_digest(part.table.drop_columns(["row", "source"])) for part in parts.values()]
        shape = {"head_width": task.head_width, "backbone_size": task.backbone_size, "the groups": task.groups}
        settings = options_identity({**plan, **shape, "the tables": tables, PHOTOS: photos})
        earlier = self.study(probe)["settings"] if self.owns(f"{probe}/{STUDY}") else {}
        earlier.setdefault(PHOTOS, settings[PHOTOS])  # format 1 did not record them
        if changed := changed_parts(earlier, settings):
            if self.results(probe) and not overwrite:
                raise UserError(
                    f"{self.path / probe} holds results that differ in {', '.join(changed)}. Choose another "
                    f"--output-dir, or replace them with --overwrite, which keeps the features."
                )
            self.remove(self.recorded_files(probe))
        sample = {role: {"rows": len(part), "photos": len(part.keys)} for role, part in parts.items()}
        self.write_json(f"{probe}/{STUDY}", {"settings": settings, "classes": task.classes, "sample": sample})

    def save(self, backbone: Path, result: Result, samples: Samples, photos: PhotoReaders) -> None:
        place = backbone.relative_to(self.path)
        with self.draft() as draft:
            (draft / place).mkdir(parents=True)
            _save_samples(samples, photos, draft / place)
            (draft / place / RESULT).write_text(json_text(result), "utf-8")
            self.install(draft, last=(place / RESULT).as_posix())

    def head_states(self, backbone: Path, run: str) -> OwnedFolder:
        """The folder of this run's states. Those of the backbone's other runs are removed."""
        own = backbone / f"head-{run[:8]}"
        for other in set(backbone.glob("head-*/")) - {own}:
            remove_states(OwnedFolder(other, OWNER), kept=[])
        return OwnedFolder(own, OWNER)


def _fields_of(file: Path) -> set[str]:
    with suppress(*MISTAKES):
        return set(content) if isinstance(content := read_json(file), dict) else set()
    return set()


def _colours(labels: np.ndarray | list[int]) -> np.ndarray:
    """Golden-ratio steps keep neighbouring classes apart."""
    return matplotlib.colormaps["hsv"](np.asarray(labels) * 0.618034 % 1, bytes=True)[..., :3]


def _save_samples(samples: Samples, photos: PhotoReaders, folder: Path) -> None:
    for place, (key, maps) in enumerate(samples.items()):
        photo = read_photo(photos[key]()).image
        photo.thumbnail(THUMBNAIL)
        for labels, target in zip(maps, (folder, folder.parent), strict=True):
            small = np.array(Image.fromarray(labels.astype(np.int32)).resize(photo.size, Image.Resampling.NEAREST))
            tint = np.where(small[..., None] > 0, _colours(small), 0).astype(np.uint8)
            Image.blend(photo, Image.fromarray(tint), 0.55).save(target / f"sample-{place}.png")
            (target / f"sample-{place}.json").write_text(json_text(np.unique(small[small > 0]).tolist()), "utf-8")


def write_report(folder: ProbeFolder) -> None:
    report, sections, every = {}, [], dict[str, Spreads]()
    for probe in folder.probes:
        if not (results := folder.results(probe)):
            continue
        study, spreads = folder.study(probe), _over_seeds(results.values())
        means = {name: {metric: its["mean"] for metric, its in own.items()} for name, own in spreads.items()}
        classes = study["classes"]
        every[probe] = spreads
        report[probe] = {"sample": study["sample"], "classes": len(classes), "scores": means, "spreads": spreads}
        trained, scored = (f"{part['rows']:,} rows on {part['photos']:,} photos" for part in study["sample"].values())
        sections.append(f"<h2>{probe}</h2><p>{len(classes)} classes. Trained on {trained}; scored on {scored}.</p>")
        sections += [_table(ResultTable("backbone", spreads)), _bars(means), _samples(results, classes)]
    overview, plot = _overview(every), _scatter(every)
    with folder.draft() as draft:
        write_tables([overview, *(ResultTable(probe, rows) for probe, rows in every.items())], draft / REPORT)
        if plot:
            (draft / PLOT).write_bytes(plot)
        opening = [_table(overview) if len(every) > 1 else "", _image(plot, PAGE_TITLE) if plot else ""]
        page = FRAME.format(title=PAGE_TITLE, style=STYLE + OWN_STYLE, body="".join([LEGEND, *opening, *sections]))
        (draft / PAGE).write_text(page, "utf-8", newline="")
        (draft / REPORT).write_text(json_text(report), "utf-8", newline="")
        folder.install(draft, stale=[PLOT])


def _over_seeds(results: Iterable[Result]) -> Spreads:
    """A backbone's run without `seeds` counts only where it has no others, since it may repeat one of them."""
    runs: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        runs[result["backbone"]].append(result)
    chosen = {name: [run for run in its if "seed" in run] or its for name, its in runs.items()}
    return {
        name: {metric: spread([run["scores"][metric] for run in its]) for metric in its[0]["scores"]}
        for name, its in chosen.items()
    }


def _overview(every: Mapping[str, Spreads]) -> ResultTable:
    """The paper's table: backbones by probes."""
    rows: dict[str, dict[str, Spread]] = defaultdict(dict)
    for probe, metric in (pair for pair in HEADLINES if pair[0] in every):
        for name, own in every[probe].items():
            rows[name][f"{probe} {metric}"] = own[metric]
    return ResultTable("backbone", rows)


def _table(table: ResultTable) -> str:
    def means(column: str) -> list[float | None]:
        cells = (own.get(column) for own in table.rows.values())
        return [cell["mean"] if isinstance(cell, dict) else None for cell in cells]

    header, *rows = ([escape(cell) for cell in row] for row in table.shown())
    for place, values in enumerate(map(means, table.columns), 1):
        known = [value for value in values if value is not None]
        for row, value in zip(rows, values, strict=True):
            row[place] = f"<b>{row[place]}</b>" if value == max(known) > min(known) else row[place]
    lines = (f"<tr><th>{name}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>" for name, *cells in rows)
    return scrolling(f"<tr>{''.join(f'<th>{name}</th>' for name in header)}</tr>{''.join(lines)}")


@matplotlib.rc_context({"text.parse_math": False})  # names stay text
def _scatter(every: Mapping[str, Spreads]) -> bytes | None:
    """A panel for each segmentation probe's two halves, and one with the box probe's naming against the first."""
    dense = [probe for probe in ("instances", "parts") if probe in every]
    pairs = [((probe, "foreground_miou"), (probe, "label_f1")) for probe in dense]
    pairs += [((probe, "foreground_map"), ("objects", "accuracy")) for probe in dense[:1] if "objects" in every]
    if not pairs:
        return None
    figure, marks = Figure((4 * len(pairs) + 4, 3.8), layout="constrained"), dict[str, Artist]()
    names = list(dict.fromkeys(name for probe in dense for name in every[probe]))
    for panel, axes in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs, strict=True):
        panel.set(xlabel=f"localization: {' '.join(axes[0])}", ylabel=f"semantics: {' '.join(axes[1])}")
        panel.margins(0.15)
        for place, name in enumerate(names):
            if all(name in every[probe] for probe, _ in axes):
                x, y = (every[probe][name][metric] for probe, metric in axes)
                style = f"C{place % 10}{MARKERS[place % len(MARKERS)]}"
                marks[name] = panel.errorbar(x["mean"], y["mean"], y["std"], x["std"], style, markersize=8)[0]
    return _png(figure, list(marks.values()), list(marks))


@matplotlib.rc_context({"text.parse_math": False})
def _bars(scores: Mapping[str, Scores]) -> str:
    if not (groups := [name for name in next(iter(scores.values())) if name.startswith("map_")]):
        return ""
    figure, width = Figure((10, 3.6), layout="constrained"), 0.8 / len(scores)
    panel, starts = figure.add_subplot(ylabel="mAP"), np.arange(len(groups))
    bars = [
        panel.bar(starts + place * width, [own[name] for name in groups], width, align="edge")[0]
        for place, own in enumerate(scores.values())
    ]
    panel.set_xticks(starts + 0.4, [name.removeprefix("map_") for name in groups])
    return _image(_png(figure, bars, list(scores)), "mAP of each attribute group")


def _png(figure: Figure, marks: Sequence[Artist], names: Sequence[str]) -> bytes:
    short = [name if len(name) <= 44 else f"{name[:10]}…{name[-33:]}" for name in names]
    figure.legend(marks, short, loc="outside right upper", frameon=False)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()


def _image(png: bytes, title: str) -> str:
    return f'<img class="plot" alt="{title}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def _samples(results: Mapping[Path, Result], classes: Sequence[str]) -> str:
    """The truth lies in the probe's folder. A backbone is shown by its first seed."""

    def cell(source: Path, place: int, key: str) -> str:
        picture = data_url(source / f"sample-{place}.png", THUMBNAIL)
        names = (
            f'<span style="color: #{_colours([label]).tobytes().hex()}">■</span> {escape(classes[label - 1])}'
            for label in read_json(source / f"sample-{place}.json")
        )
        return f'<td><img alt="{escape(key)}" src="{picture}"><small>{" ".join(names)}</small></td>'

    first, sources = next(iter(results)), dict[str, Path]()
    for path, result in results.items():
        sources.setdefault(result["backbone"], path)
    keys, titles = results[first]["samples"], "".join(f"<th>{escape(name)}</th>" for name in ["truth", *sources])
    folders = [first.parent, *sources.values()]
    rows = ("".join(cell(source, place, key) for source in folders) for place, key in enumerate(keys))
    return scrolling(f'<tbody class="samples"><tr>{"</tr><tr>".join([titles, *rows])}</tr></tbody>') if keys else ""
