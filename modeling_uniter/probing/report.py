"""The results in a probing folder, as JSON and as one self-contained page."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from PIL import Image

from ..data.photos import PhotoReaders
from ..inference.pages import data_url
from ..processing.photo import read_photo
from ..runtime.files import json_text, read_json
from .folder import PAGE, PAGE_TITLE, REPORT, ProbeFolder, Result
from .probe import Samples, Scores

THUMBNAIL = (256, 256)
MARKERS = "osD^vP<X>*"
TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 15px/1.4 system-ui, sans-serif; margin: 2rem; overflow-wrap: break-word }}
div {{ overflow-x: auto }}
table {{ border-collapse: collapse }}
th, td {{ border-bottom: 1px solid #ddd; padding: 0.3rem 0.6rem; text-align: right }}
th:first-child, .samples * {{ text-align: left; vertical-align: top }}
.samples th {{ max-width: 256px }}
.plot {{ max-width: 100%; margin-top: 1rem }}
small {{ display: block; max-width: 256px }}
</style>
<h1>{title}</h1>
<p>Frozen backbones under small heads. Scores are in percent, and the best of each column is bold.</p>
{sections}
</html>
"""


def _colours(labels: np.ndarray | list[int]) -> np.ndarray:
    """Golden-ratio steps keep neighbouring classes apart."""
    return matplotlib.colormaps["hsv"](np.asarray(labels) * 0.618034 % 1, bytes=True)[..., :3]


def save_samples(samples: Samples, photos: PhotoReaders, folder: Path) -> None:
    for place, (key, maps) in enumerate(samples.items()):
        photo = read_photo(photos[key]()).image
        photo.thumbnail(THUMBNAIL)
        for labels, target in zip(maps, (folder, folder.parent), strict=True):
            small = np.array(Image.fromarray(labels.astype(np.int32)).resize(photo.size, Image.Resampling.NEAREST))
            tint = np.where(small[..., None] > 0, _colours(small), 0).astype(np.uint8)
            Image.blend(photo, Image.fromarray(tint), 0.55).save(target / f"sample-{place}.png")
            (target / f"sample-{place}.json").write_text(json_text(np.unique(small[small > 0]).tolist()), "utf-8")


def write_report(folder: ProbeFolder) -> None:
    report, sections = {}, []
    for probe in folder.probes:
        if not (results := folder.results(probe)):
            continue
        study = folder.study(probe)
        scores = {result["backbone"]: result["scores"] for result in results.values()}
        report[probe] = {"sample": study["sample"], "classes": len(study["classes"]), "scores": scores}
        sizes = [f"{part['rows']:,} rows on {part['photos']:,} photos" for part in study["sample"].values()]
        sections.append(
            f"<h2>{probe}</h2><p>{len(study['classes'])} classes. Trained on {sizes[0]}; scored on {sizes[1]}.</p>"
        )
        with matplotlib.rc_context({"text.parse_math": False}):  # names stay text
            sections += [_table(scores), _scatter(scores), _bars(scores)]
        sections.append(_samples(folder.path / probe, results, study["classes"]))
    folder.write_json(REPORT, report)
    folder.write_text(PAGE, TEMPLATE.format(title=PAGE_TITLE, sections="\n".join(filter(None, sections))))


def _table(scores: Mapping[str, Scores]) -> str:
    metrics = list(next(iter(scores.values())))
    rows = ["<tr><th>backbone</th>" + "".join(f"<th>{escape(name)}</th>" for name in metrics) + "</tr>"]
    for backbone, own in scores.items():
        cells = []
        for name in metrics:
            column = [other[name] for other in scores.values()]
            is_best = own[name] == max(column) > min(column)
            cells.append(f"<td><b>{own[name]:.1f}</b></td>" if is_best else f"<td>{own[name]:.1f}</td>")
        rows.append(f"<tr><th>{escape(backbone)}</th>{''.join(cells)}</tr>")
    return f"<div><table>{''.join(rows)}</table></div>"


def _scatter(scores: Mapping[str, Scores]) -> str:
    if "label_f1" not in next(iter(scores.values())):
        return ""
    figure = Figure((8, 3.6), layout="constrained")
    panel = figure.add_subplot(xlabel="localization: foreground mIoU", ylabel="semantics: label F1")
    marks = [
        panel.scatter(own["foreground_miou"], own["label_f1"], 70, marker=MARKERS[place % len(MARKERS)])
        for place, own in enumerate(scores.values())
    ]
    panel.margins(0.15)
    return _plot(figure, marks, list(scores), PAGE_TITLE)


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
    return _plot(figure, bars, list(scores), "mAP of each attribute group")


def _plot(figure: Figure, marks: Sequence[Artist], names: Sequence[str], title: str) -> str:
    short = [name if len(name) <= 44 else f"{name[:10]}…{name[-33:]}" for name in names]
    figure.legend(marks, short, loc="outside right upper", frameon=False)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return (
        f'<img class="plot" alt="{title}" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'
    )


def _samples(folder: Path, results: Mapping[Path, Result], classes: Sequence[str]) -> str:
    def cell(source: Path, place: int, key: str) -> str:
        picture = data_url(source / f"sample-{place}.png", THUMBNAIL)
        names = (
            f'<span style="color: #{_colours([label]).tobytes().hex()}">■</span> {escape(classes[label - 1])}'
            for label in read_json(source / f"sample-{place}.json")
        )
        return f'<td><img alt="{escape(key)}" src="{picture}"><small>{" ".join(names)}</small></td>'

    keys = next(iter(results.values()))["samples"]
    titles = "".join(f"<th>{escape(name)}</th>" for name in ["truth", *(part["backbone"] for part in results.values())])
    rows = ("".join(cell(source, place, key) for source in [folder, *results]) for place, key in enumerate(keys))
    return f'<div><table class="samples"><tr>{"</tr><tr>".join([titles, *rows])}</tr></table></div>' if keys else ""
