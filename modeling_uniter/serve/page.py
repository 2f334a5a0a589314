"""The page: a tab for each thing that the served models and indexes can do. Its script calls the server."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from importlib import resources

import gradio as gr
from fastapi import FastAPI

from ..inference.answering import Answering
from ..inference.pages import STYLE, note
from .requests import LARGEST_PHOTO, LONGEST_TEXT, MOST_HITS
from .service import Service

FILES = resources.files(__package__)
# For each task: the tab's name, what to do in it, its text's label, and an example of that.
TABS = {
    "vqa": ("Ask", "Choose a photo, and ask a question about it.", "Question", "How many dogs are there?"),
    "referring": ("Point", "Choose a photo, and describe one thing in it.", "Description", "the man on the left"),
    "classification": ("Classify", "Choose a photo to label.", "Its text, if it has one", ""),
    "entailment": ("Check", "Choose a photo, and state something about it.", "Statement", "The bus is empty."),
    "nlvr2": ("Compare", "Choose two photos, and state something about them.", "Statement", "Both show a dog."),
}
OTHER_TAB = ("Predict", "Choose a photo, and fill in the fields.", "Text", "")


def mount_page(app: FastAPI, service: Service) -> None:
    with gr.Blocks(title="UNITER", analytics_enabled=False, fill_width=False) as page:
        gr.HTML("<h1>UNITER</h1>")
        tabs = _Tabs()
        for name, live in service.indexes.items():
            tabs.search(name, live.index.num_photos)
        readers = {name: model for name, model in service.models.items() if model.processor.extractor}
        for name, model in sorted(readers.items(), key=lambda pair: pair[1].task.name != "vqa"):
            if not model.task.matches:
                tabs.predict(name, model)
        if matcher := next((name for name, model in readers.items() if model.task.matches), None):
            tabs.classify_by_names(matcher)
        explaining = [name for name, model in readers.items() if hasattr(model.network, "uniter") and not model.paired]
        if explaining:
            tabs.explain(matcher if matcher in explaining else explaining[0])
        if not tabs.titles:
            gr.HTML(note("These models record no extractor, so they cannot read photos."))
    script = f"<script>const LARGEST_PHOTO = {LARGEST_PHOTO};\n{(FILES / 'page.js').read_text('utf-8')}</script>"
    gr.mount_gradio_app(
        app,
        page,
        "/",
        footer_links=[],
        ssr_mode=False,
        pwa=False,
        mcp_server=False,
        enable_monitoring=False,
        theme=gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
        css=STYLE + (FILES / "page.css").read_text("utf-8"),
        head=script,
    )


class _Tabs:
    def __init__(self) -> None:
        self.titles: list[str] = []

    def search(self, index: str, photos: int) -> None:
        with self._tab("Search", index):
            gr.HTML(
                f"<p>Describe what to find among about {photos:,} photos, or choose a photo to find similar ones.</p>"
            )
            fields: dict[str, gr.components.Component] = {"text": _text("Words", "two dogs on a sofa")}
            self._photo("like", "Or a photo")
            with gr.Accordion("Options", open=False):
                fields["where"] = _text("Only where", "folder=2024; colour=red")
                fields["min_match"] = gr.Slider(0, 1, 0, step=0.05, label="Least match")
                fields["top_k"] = gr.Slider(1, MOST_HITS, 12, step=1, label="Most hits")
            self._action("Search", "search", {"index": index}, fields)

    def predict(self, name: str, model: Answering) -> None:
        title, advice, label, example = TABS.get(model.task.name, OTHER_TAB)
        with self._tab(title, name):
            gr.HTML(f"<p>{advice}</p>")
            for side in ("Left photo", "Right photo") if model.paired else ("Photo",):
                self._photo("images" if model.paired else "image", side, is_needed=True)
            fields = {"text": _text(label, example)} if "text" in model.fields and model.fed.text != "none" else {}
            for listed in (field for field in ("choices", "rationales") if field in model.fields):
                fields[listed] = _text(f"{listed.capitalize()}, between semicolons", "")
            self._action(title, "predict", {"model": name}, fields)

    def classify_by_names(self, name: str) -> None:
        with self._tab("Classify", "your own labels"):
            gr.HTML("<p>Choose a photo, and name the classes to choose among.</p>")
            self._photo("image", "Photo", is_needed=True)
            fields = {"labels": _text("Classes, between commas", "cat, dog, bicycle")}
            self._action("Classify", "predict", {"model": name}, fields, needed=["labels"])

    def explain(self, name: str) -> None:
        with self._tab("Explain", name):
            gr.HTML("<p>Choose a photo and write a sentence, to see which words go with which regions.</p>")
            self._photo("image", "Photo", is_needed=True)
            fields = {"text": _text("Sentence", "a dog to the left of a bench")}
            self._action("Explain", "explain", {"model": name}, fields, needed=["text"])

    def _tab(self, title: str, owner: str) -> gr.Tab:
        self.titles.append(f"{title}: {owner}" if title in self.titles else title)
        return gr.Tab(self.titles[-1], elem_id=f"tab-{len(self.titles)}")

    def _photo(self, field: str, label: str, is_needed: bool = False) -> None:
        """The browser's own input. Gradio's would keep the photo on disk, and take a request's word for its path."""
        choice = f'<input type="file" accept="image/*,.heic" name="{field}"{" required" * is_needed}>'
        gr.HTML(
            f'<label class="choice">{escape(label)} {choice}<img alt="The chosen photo" hidden></label>', padding=False
        )

    def _action(
        self,
        title: str,
        route: str,
        fixed: Mapping[str, str],
        fields: Mapping[str, gr.components.Component],
        needed: Sequence[str] = (),
    ) -> None:
        form = {"tab": f"tab-{len(self.titles)}", "route": route, "fixed": fixed, "names": [*fields], "needed": needed}
        button = gr.Button(title, variant="primary")
        gr.HTML(f'<div class="results" aria-live="polite" data-form="{escape(json.dumps(form))}"></div>', padding=False)
        triggers = [button.click, *(field.submit for field in fields.values() if isinstance(field, gr.Textbox))]
        gr.on(triggers, None, list(fields.values()), js=f"(...values) => {{ submit('{form['tab']}', values); }}")


def _text(label: str, example: str) -> gr.Textbox:
    return gr.Textbox(label=label, placeholder=example and f"such as: {example}", max_lines=1, max_length=LONGEST_TEXT)
