"""The commands that run or serve a trained model."""

from typing import Any

from ..data.tables import without_inputs
from ..inference.answering import task_for
from ..inference.evaluating import evaluate_model
from ..inference.explanation import explain
from ..inference.inputs import open_regions
from ..inference.opening import Model, on_device
from ..inference.predicting import predict
from ..original.databases import SELECTION_OPTIONS, Selection
from ..runtime.options import Options
from ..tasks.registry import TASKS
from .parser import Parser, Run

STORE_FLAGS = {"regions", "extra_regions", "against_regions"}


def evaluate_command(parser: Parser) -> Run:
    """Score a model on a table. Metrics are in percent."""
    _add_shared_flags(parser, "the table's validation rows, or else its test rows")
    parser.add_list("--data", "TABLE", required=True)
    parser.add_switch("--shuffle-images", "give every example another photo, as a control")
    parser.add_argument("--group-by", metavar="COLUMN", help="also score the rows of each of its values")
    parser.add_argument("--html", metavar="FILE", help="also write a page of the scores and the worst mistakes")
    parser.add_argument("--against", metavar="OTHER", help="another model: adds the difference, with a 95%% interval")
    parser.add_list("--against-regions", "STORE", "its regions, if it reads other features")
    parser.add_argument("--objectives", help="for a pre-trained model: those to score, such as itm,mlm")
    parser.add_switch("--all-pairs", "retrieval: score every pair jointly, as in the paper")
    return lambda **options: evaluate_model(**_opened(options))


def predict_command(parser: Parser) -> Run:
    """Predict for a table, for one photo, or for every photo of --images: folders, archives or indexes."""
    _add_shared_flags(parser, "every row of a table, and a dataset's test split")
    parser.add_list("--data", "TABLE")
    parser.add_list("--image", "PHOTO", "a photo (two for nlvr2), or its key in --regions")
    parser.add_argument("--text", help="the sentence for --image, or for every photo")
    parser.add_list("--choices", "TEXT", "with --text: the answers to choose from")
    parser.add_list("--rationales", "TEXT", "with --text: the rationales to choose from")
    summary = "the records as .jsonl, .csv or .parquet; or the task's submission format"
    parser.add_argument("--output", metavar="FILE", help=summary)
    parser.add_switch("--logits", "add every label's logit to each record")
    return _predict


def _predict(**options: Any) -> object:
    records = predict(**_opened(options), keep="output" not in options)
    if "output" in options:
        return {"output": options["output"], "predictions": len(records)}
    return without_inputs(records[0]) if "image" in options else records


def explain_command(parser: Parser) -> Run:
    """Show the transport plan and the attention between a sentence's words and a photo's regions."""
    parser.add_argument("model", metavar="MODEL", help="a checkpoint or LoRA adapter of any task")
    parser.add_argument("--image", required=True, metavar="PHOTO")
    parser.add_argument("--text", required=True)
    parser.add_argument("--output", required=True, metavar="FILE", help="a page (.html) or a picture (.png)")
    parser.add_argument("--layer", type=int, metavar="N", help="show this layer's attention, from 1; default: the mean")
    parser.add_argument("--head", type=int, metavar="N", help="the same for a head")
    parser.add_list("--regions", "STORE", "take the photo's regions from here")
    parser.add_argument("--weights", help="the bottom-up detector: a Hub name or a file")
    parser.add_device_flag()
    return _explain


def _explain(model: str, image: str, text: str, **options: Any) -> object:
    found = explain(_model(model, None, options), image, text, **options)
    words = [
        {"word": word, "region": found.region_names[best], "box": [round(edge) for edge in found.boxes[best].tolist()]}
        for word, best in zip(found.words, found.best_regions(), strict=True)
    ]
    return {"output": options["output"], "words": words}


def serve_command(parser: Parser) -> Run:
    """Serve indexes and models as a page, and as an HTTP interface."""
    from ..serve.app import TOKEN_VARIABLE, run_server  # only this command needs it

    parser.add_argument("sources", nargs="*", metavar="MODEL_OR_INDEX", help="default: the starter")
    parser.add_argument("--host", help="default: 127.0.0.1, which only this machine reaches; another needs --token")
    parser.add_argument("--port", type=int, metavar="N", help="default: 7860")
    summary = f"what visitors must give; {TOKEN_VARIABLE} keeps it out of the list of processes"
    parser.add_argument("--token", "--password", metavar="SECRET", help=summary)
    parser.add_list("--allow-host", "NAME", "other names that the server goes by", dest="allowed_hosts")
    parser.add_device_flag()
    return run_server


def _add_shared_flags(parser: Parser, default_split: str) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a checkpoint, adapter or export: a folder, a Hub name or `starter`"
    )
    parser.add_argument("--task", choices=list(TASKS), help="default: the checkpoint's own")
    parser.add_list("--labels", "NAME", "classify by these class names alone; or a text, JSON or table file of them")
    parser.add_argument("--template", metavar="TEXT", help="the sentence for each of them; default: 'a photo of {}'")
    parser.add_argument("--split", help=f"a split, several as a,b or all; default: {default_split}")
    parser.add_argument("--batch-tokens", type=int, metavar="N", help="padded tokens in a batch")
    parser.add_argument("--max-regions", type=int, metavar="N", help="use only each photo's first N detected regions")
    parser.add_switch("--bf16", "compute in bfloat16: faster on hardware that has it")
    parser.add_argument("--weights", help="the bottom-up detector: a Hub name or a file")
    parser.add_device_flag()
    parser.add_reading_flags(list_cells=True)
    parser.add_region_flags()
    parser.add_selection_flags()


def _opened(options: Options) -> Options:
    """The options, with the model and the stores opened as their flags say."""
    selection = Selection.from_options({name: options.pop(name, None) for name in SELECTION_OPTIONS})
    selected = options.keys() & STORE_FLAGS if selection else ()  # or the checkpoint's selection holds
    stores = {name: open_regions(options[name], selection) for name in selected}
    task = task_for(options.pop("task", None), options.get("labels"))
    model = _model(options["model"], task, options)
    return options | stores | {"model": model}


def _model(name: str, task: str | None, options: Options) -> Model:
    model, processor = on_device(name, task, options.get("device"))
    if weights := options.pop("weights", None):
        processor.use_weights(weights)
    return model, processor
