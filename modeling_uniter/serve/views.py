"""The page's answers, as HTML."""

from collections.abc import Mapping
from html import escape

from ..inference.explanation import explain
from ..inference.pages import Mark, note, picture, shortened, table
from ..search.gallery import gallery
from .requests import Predict, Refusal, Search
from .service import Service

LARGE = (900, 900)
MOST_LABELS = 10


def search_view(service: Service, request: Search) -> str:
    hits, live = service.search(request), service.live_index(request.index)
    return gallery(hits, live.finder.read, live.index.store, has_buttons=True)


def predict_view(service: Service, request: Predict) -> str:
    record = service.predict(request)
    if "box" in record:
        marked = picture(
            request.image, "The photo, with the box", [Mark(record["box"], str(request.text))], None, LARGE
        )
        return _headline(f"Found, with {record['score']:.0%} confidence") + marked
    if isinstance(shares := record.get("probabilities"), Mapping):
        best = sorted(shares, key=shares.__getitem__, reverse=True)[:MOST_LABELS]
        rows = ([name, f"{shares[name]:.1%}"] for name in best)
        return _headline(record["label"] or "No label fits") + table(["Label", "Probability"], rows)
    if "answer" in record:
        return _headline(record["answer"]) + note(f"Confidence: {record['score']:.0%}")
    return table(["Result", "Value"], record.items())


def explain_view(service: Service, request: Predict) -> str:
    if request.image is None or request.text is None:
        raise Refusal(422, "Give a photo as `image`, and a sentence as `text`.")
    model = service.model_for(request)
    regions = model.regions(request.image, "the photo")
    found = explain(model.pair, request.image, request.text, regions=regions)
    return f'<iframe sandbox="allow-scripts" title="Words and regions" srcdoc="{escape(found._page())}"></iframe>'


def _headline(value: object) -> str:
    return f'<p class="headline">{shortened(value)}</p>'
