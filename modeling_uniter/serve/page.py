"""The page, and the parts of it that its script asks for. All that a visitor reads of an answer is worded here."""

import base64
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from html import escape
from importlib import resources
from typing import Any, NamedTuple
from urllib.parse import urlencode

from jinja2 import Template
from scipy.special import softmax

from ..data.tables import PREFIX, plain_label
from ..inference.explanation import TEMPLATE, explain
from ..inference.pages import STYLE, Mark, figure, note, percent, picture, shortened, table
from ..processing.photo import UnreadablePhoto
from ..runtime.errors import UserError
from ..search.querying import EVEN_MATCH, Hit, SearchIndex, columns_of, marks_of
from .service import LARGEST_PHOTO, LONGEST_TEXT, MOST_HITS, Predict, Refusal, Search, Service

Parts = dict[str, Any]

SMALL, LARGE = 480, 1600
MOST_LABELS = 10
MOST_BROWSED, EVERY_PHOTO = 50_000, "image!="  # a larger index takes seconds to list
HTML, SCRIPT, OWN_STYLE = (
    (resources.files(__package__) / name).read_text("utf-8") for name in ("page.html", "page.js", "page.css")
)
# For each task: its tab's title, its text's label, and an example of that.
TABS = {
    "vqa": ("Ask", "Question", "How many dogs are there?"),
    "referring": ("Point", "What to point at", "the man on the left"),
    "classification": ("Classify", "The photo's text", ""),
    "entailment": ("Check", "A statement about the photo", "The bus is empty."),
    "nlvr2": ("Compare", "A statement about the two photos", "Both show a dog."),
}
# For each filter that needs no table: its name in words, and an example.
KNOWN = {
    "taken": ("Date taken", "2024-06"),
    "folder": ("Folder", "holiday"),
    "width": ("Width in pixels", "1920"),
    "height": ("Height in pixels", "1080"),
    "image": ("File", "IMG_0001.JPG"),
}
COUNT = "count."
# Each sign in words, and in words for a date.
SIGNS = {
    "=": ("is", "in"),
    "!=": ("is not", "not in"),
    ">=": ("is at least", "from"),
    "<=": ("is at most", "until"),
    ">": ("is more than", "after"),
    "<": ("is less than", "before"),
}


class Field(NamedTuple):
    name: str
    label: str
    example: str = ""
    needed: bool = True
    between: str = ""  # the marks between a list's items


class Tab(NamedTuple):
    title: str
    route: str = "predict"
    model: str = ""
    fields: Sequence[Field] = ()
    is_paired: bool = False

    @property
    def id(self) -> str:
        return re.sub(r"\W+", "-", self.title.lower())


class Page:
    def __init__(self, service: Service) -> None:
        self.service, self.tabs = service, list[Tab]()
        for tab, owner in _tabs(service):
            is_taken = any(tab.title == other.title for other in self.tabs)
            self.tabs.append(tab._replace(title=f"{tab.title}: {owner}") if is_taken else tab)
        self.html = Template(HTML, autoescape=True).render(
            search=Tab("Search"),
            tabs=self.tabs,
            indexes=list(service.indexes),
            signs=SIGNS,
            style=STYLE + OWN_STYLE,
            script=SCRIPT,
            largest_photo=LARGEST_PHOTO,
            longest_text=LONGEST_TEXT,
            most_hits=MOST_HITS,
        )
        # Only these two scripts run: an explanation's frame comes under its page's policy.
        scripts = SCRIPT, TEMPLATE.partition("<script>")[2].partition("</script>")[0]
        hashes = (f"'sha256-{base64.b64encode(hashlib.sha256(one.encode()).digest()).decode()}'" for one in scripts)
        policy = "default-src 'self' data:; style-src 'unsafe-inline'; form-action 'none'; base-uri 'none'; script-src "
        self.headers = {"content-security-policy": policy + " ".join(hashes)}

    def search(self, request: Search) -> Parts:
        """The last of `top_k` hits is not shown. It tells whether there are more."""
        index = (live := self.service.live_index(request.index)).current()
        filters = request.where if isinstance(request.where, list) else []
        is_like = bool(request.like or request.like_key)
        if request.text or is_like or request.where:
            hits = [] if (verdict := _blocking(index, filters)) else self.service.search(request)
        else:
            verdict = "<p>Describe what to find, or add a filter.</p>"
            hits = index.search(where=EVERY_PHOTO, top_k=request.top_k) if index.num_photos <= MOST_BROWSED else []
        has_more = len(hits) == request.top_k
        fitting = sum(hit["match"] >= EVEN_MATCH for hit in hits) if request.text else len(hits)
        verdict = verdict or _verdict(request, len(hits), fitting)
        hits = hits[:-1] if has_more else hits
        cards = [self._card(request, hit, marks) for hit, marks in zip(hits, marks_of(hits), strict=True)]
        if 0 < fitting < len(hits):
            cards.insert(fitting, '<li class="divider" data-key="">These are less likely to fit</li>')
        like = "Like your photo"
        if request.like_key in index.store:
            like = f'<img alt="" src="{escape(self._url(request.index, str(request.like_key), SMALL))}">Like this photo'
        chips = [_chip("like", "", like)] * is_like + [_chip("where", one, escape(_in_words(one))) for one in filters]
        return {
            "verdict": verdict,
            "hits": "".join(cards),
            "more": has_more,
            "chips": "".join(chips),
            "filters": "".join(_filter_options(live.classes, hits)),
        }

    def _url(self, index: str | None, key: str, size: int | None = None) -> str:
        version = self.service.live_index(index).index.store.photo_of(key)
        query = {"index": index, "key": key, "size": size, "version": version}
        return f"api/photo?{urlencode({name: value for name, value in query.items() if value})}"

    def _card(self, request: Search, hit: Hit, marks: Sequence[Mark]) -> str:
        """A thumbnail, and in a template what opens. Only words give a probability that a photo fits."""
        key, store = hit["image"], self.service.live_index(request.index).index.store
        width, height = size = store.read(key, False).size
        small, large = (figure(self._url(request.index, key, side), key, size, marks) for side in (SMALL, LARGE))
        match = f"<b>Match {percent(hit['match'])}</b>" * bool(request.text)
        taken = (store.traits(key).taken or "").replace("T", " ")
        facts = {"Date taken": taken, "Size": f"{width} × {height}", "Path": hit["path"]}
        rows = [*facts.items(), *((name.removeprefix(PREFIX), cell) for name, cell in columns_of(hit).items())]
        details = "".join(
            f"<dt>{shortened(name)}</dt><dd>{escape(cell) if isinstance(cell, str) else shortened(cell)}</dd>"
            for name, cell in rows
            if cell not in (None, "", [])
        )
        like = "<button data-like>More like this</button>"
        uses = (f'<button data-use="{tab.id}">{escape(tab.title)}</button>' for tab in self.tabs if not tab.is_paired)
        download = f'<a class="button" download href="{escape(self._url(request.index, key))}">Download</a>'
        return (
            f'<li data-key="{escape(key)}"><a data-open>{small}</a><p>{match}{like}</p><template>{large}<div>'
            f'<h2>{escape(key)}</h2>{match}<p class="row">{download}{like}</p><p class="row">{"".join(uses)}</p>'
            f"<dl>{details}</dl></div></template></li>"
        )

    def preview(self, request: Predict) -> Parts:
        """The server draws it, since browsers do not read every kind of photo."""
        return {"picture": self._picture(request)}

    def _picture(self, request: Predict, marks: Sequence[Mark] = ()) -> str:
        return picture(self.service.photo_for(request), "The chosen photo", marks, None, (LARGE, LARGE))

    def predict(self, request: Predict) -> Parts:
        if request.labels is not None and len(set(map(plain_label, request.labels))) < 2:
            raise Refusal(422, "Name at least two different labels, with commas between them.")
        if request.choices is not None and len(request.choices) < 2:
            raise Refusal(422, "Give at least two choices, with semicolons between them.")
        record = self.service.predict(request)
        if "boxes" not in record:
            return {"answer": _answer(record, request)}
        marks = [Mark(found["box"], str(request.text)) for found in record["boxes"]]
        answer = _headline(f"Found {len(marks)}" if marks else "Not found")
        # The paper's head takes for granted that the thing is there, so it tells only how likely its choice is.
        is_grounded = self.service.model_for(request).network.config.is_grounded
        share = f"Match {percent(record['match'])}" if is_grounded else f"Probability {percent(record['score'])}"
        return {"answer": f"{answer}<p>{share}</p>", "picture": self._picture(request, marks)}

    def explain(self, request: Predict) -> Parts:
        model, photo = self.service.model_for(request), self.service.photo_for(request)
        page = explain(model.pair, photo, request.text or "").page()
        frame = f'<iframe sandbox="allow-scripts" title="Words and regions" srcdoc="{escape(page)}"></iframe>'
        return {"answer": "", "picture": frame}


def plain_words(error: UserError) -> str:
    if isinstance(error, UnreadablePhoto):
        return "This photo cannot be read. Its file may be damaged."
    return error.plain if isinstance(error, Refusal) else str(error)


def _tabs(service: Service) -> Iterator[tuple[Tab, str]]:
    """Each with what tells it from another of the same title."""
    readers = {name: model for name, model in service.models.items() if model.processor.extractor}
    for name, model in sorted(readers.items(), key=lambda pair: pair[1].task.name != "vqa"):
        if not model.task.matches:
            title, label, example = TABS.get(model.task.name, ("Predict", "Text", ""))
            is_needed = "text" in model.lacking({}) or model.fed.text == "all"
            lists = [Field(one, f"{one.title()}, between semicolons", between=";") for one in ("choices", "rationales")]
            fields = [Field("text", label, example, is_needed)] * (model.fed.text != "none") + lists
            yield Tab(title, "predict", name, [one for one in fields if one.name in model.columns], model.paired), name
    by_matching = sorted(readers, key=lambda name: not readers[name].task.matches)
    if by_matching and readers[by_matching[0]].task.matches:
        labels = Field("labels", "Labels to choose among", "cat, dog, bicycle", between=",;")
        yield Tab("Classify", "predict", by_matching[0], [labels]), "your own labels"
    if able := [name for name in by_matching if hasattr(readers[name].network, "uniter") and not readers[name].paired]:
        yield Tab("Explain", "explain", able[0], [Field("text", "A sentence", "a dog beside a bench")]), able[0]


def _verdict(request: Search, hits: int, fitting: int) -> str:
    is_like, words = request.like or request.like_key, f"“{request.text}”"
    if not hits:
        return note("No other photo passes the filters." if is_like and request.where else "No photo was found.")
    if not fitting:
        return note(f"No photo seems to fit {words}. These are the nearest.")
    counted = f"More than {fitting - 1:,}" if fitting == request.top_k else f"{fitting:,}"
    counted += " photo" if fitting == 1 else " photos"
    if request.text:
        order = ", the most alike first" if is_like else ""
        return f"<p>{counted} seem{'s' * (fitting == 1)} to fit {escape(words)}{order}.</p>"
    return "<p>The most alike come first.</p>" if is_like else f"<p>{counted} pass{'es' * (fitting == 1)}.</p>"


def _blocking(index: SearchIndex, filters: list[str]) -> str:
    """A note that names the filter that cannot be used or leaves nothing, if there is one."""
    with suppress(UserError):
        if not index.why_nothing_passes(filters):
            return ""
    for one in filters:
        try:
            if index.why_nothing_passes([one]):
                return note(f"No photo passes the filter “{_in_words(one)}”.")
        except UserError:
            advice = "Write a number as 1299.5, and a date as 2024-06-30 or 2024-06."
            return note(f"The filter “{_in_words(one)}” cannot be used here. {advice}")
    return note("No photo passes all of these filters together.")


def _described(name: str) -> tuple[str, str]:
    """A filter's name in words, and an example of its value."""
    return (f"Number of ‘{name.removeprefix(COUNT)}’", "1") if name.startswith(COUNT) else KNOWN.get(name, (name, ""))


def _in_words(written: str) -> str:
    if not (parts := re.fullmatch(r"\s*(.+?)\s*([<>!]=|[<>=])=?\s*(.*)", written, re.DOTALL)):
        return written
    name, sign, value = parts.groups()
    return f"{_described(name)[0]} {SIGNS[sign][name == 'taken' and bool(value)]} {value or 'empty'}"


def _chip(name: str, value: str, html: str) -> str:
    return f'<button class="chip" title="Remove" data-remove="{name}" value="{escape(value)}">{html}</button>'


def _filter_options(classes: Sequence[str], hits: Sequence[Hit]) -> Iterator[str]:
    """The tables' columns are those that these hits have. The script adds them to those that it has seen."""
    columns = [name.removeprefix(PREFIX) for hit in hits for name in columns_of(hit) if name != "copies"]
    for name in dict.fromkeys([*KNOWN, *columns, *(COUNT + name for name in classes)]):
        label, example = _described(name)
        yield f'<option value="{escape(name)}" data-example="{example}">{escape(label)}</option>'


def _answer(record: Mapping[str, Any], request: Predict) -> str:
    if "answer" in record:
        return f"{_headline(record['answer'])}<p>Probability {percent(record['score'])}</p>"
    if request.choices and (scores := record.get("scores") or record.get("answer_scores")):
        reason = request.rationales and f"<p>Because: {shortened(request.rationales[record['rationale_label']])}</p>"
        shares = dict(zip(request.choices, softmax(scores), strict=True))
        return _headline(request.choices[record["label"]]) + (reason or "") + _shares(shares)
    if (true := record.get("probability_true")) is not None:
        return _headline(record["label"]) + _shares({"True": true, "False": 1 - true})
    if not isinstance(record.get("probabilities"), Mapping):
        return table(["Result", ""], ([name.replace("_", " "), value] for name, value in record.items()))
    if record.get("match", 1) < EVEN_MATCH:
        return f"{_headline('No label fits')}<p>If it had to be one of them:</p>{_shares(record['probabilities'])}"
    return _headline(record["label"] or "No label fits") + _shares(record["probabilities"])


def _shares(shares: Mapping[str, float]) -> str:
    best = sorted(shares, key=shares.__getitem__, reverse=True)[:MOST_LABELS]
    return table(["Label", "Probability"], ([name, percent(shares[name])] for name in best))


def _headline(value: object) -> str:
    return f'<p class="headline">{shortened(value)}</p>'
