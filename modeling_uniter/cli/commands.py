"""Each command declares its flags, and returns what to call with them. Its docstring heads its help.

A command imports only what it needs: a search starts without PyTorch, and a prediction without `Trainer`.
"""

import argparse
import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..runtime.errors import UserError
from .parser import NameMapping, Options, Parser, Run, flag

logger = logging.getLogger(__name__)

MAIN_OPTIONS = (
    *("model", "train", "validation", "validation_fraction", "columns", "regions", "images", "output_dir"),
    *("recipe", "lora", "overwrite", "max_steps", "batch_size", "learning_rate"),
)
MAIN_SETTINGS = 6  # a task lists those that matter most first
MAIN_PROBE_OPTIONS = (
    *("backbones", "backbone_size", "images", "train", "validation", "validation_fraction", "columns", "output_dir"),
    *("groups", "recipe", "head_width", "batch_size", "overwrite", "max_steps", "learning_rate", "seeds"),
)
STORE_FLAGS = {"regions", "extra_regions", "against_regions"}


# Stores and tables


def extract_command(parser: Parser) -> Run:
    """Turn folders and archives of photos into a region store."""
    from ..data.extraction import extract_photos, extract_regions, extractor_for
    from ..data.store import RegionStore

    parser.add("photos", "PHOTOS", "folders, or tar or zip archives", nargs="*")
    parser.add("--output-dir", "STORE", "a new store, or one to bring up to date", required=True)
    parser.add("--boxes", "TABLE", "your own boxes: columns `image` and `boxes` (or `box`)")
    parser.add_switch("--without-photos", "store --boxes alone; its rows also have `width`, `height` and `names`")
    parser.add("--shard", "I/N", "take one of N parts of the photos, for a store of its own")
    parser.add_device_flags()
    parser.add_reading_flags()
    parser.add_extractor_flags()

    def run(output_dir: str, photos: Sequence[str] = (), **options: Any) -> object:
        if options.get("without_photos") or not photos:
            store = extract_regions(photos, output_dir, **options, shared=True)
            boxes = int(store.catalog["num_regions"].to_numpy().sum())
            return {"store": output_dir, "photos": len(store), "boxes": boxes}
        extractor = extractor_for(output_dir, **options.pop("extractor", {}), device=options.pop("device", None))
        report = extract_photos(photos, output_dir, extractor, **options, shared=True)
        return {"store": output_dir, "photos": len(RegionStore(output_dir))} | report.summary()

    return run


def describe_command(parser: Parser) -> Run:
    """Write rule-made statements, referring phrases and questions about the boxes that a detector finds."""
    from ..data.extraction import extractor_for
    from ..inference.opening import open_regions
    from ..sentences.describing import describe_regions

    parser.add_list("--regions", "STORE", "region stores; they unite")
    parser.add_list("--images", "PHOTOS", "folders or archives to extract into DIR/regions first")
    parser.add("--output-dir", "DIR", required=True)
    parser.add("--annotated", "STORE", "the same photos' boxes as people drew and named them")
    parser.add_list("--captions", "TABLE", "people's captions; they add the two tables that make a starter")
    parser.add_list("--texts", "TABLE", "more sentences to learn to read, such as questions")
    parser.add("--max-photos", "N", "describe only so many, drawn at random", type=int)
    parser.add("--seed", "N", "another gives other facts and wordings; default: 0", type=int)
    parser.add_runtime_flag()
    parser.add_extractor_flags()

    def run(output_dir: str, regions: list[str] | None = None, **options: Any) -> object:
        if "extractor" in options:
            options["extractor"] = extractor_for(Path(output_dir, "regions"), **options["extractor"])
        return describe_regions(open_regions(regions), output_dir, **options)

    return run


def filter_command(parser: Parser) -> Run:
    """Drop from a pre-training table every photo of the evaluation tables, and report the counts."""
    from ..data.splits import remove_overlap

    parser.add("data", "TABLE")
    parser.add_list("--evaluation", "TABLE", required=True)
    parser.add("--output", "FILE", "the JSON Lines table to write", required=True)
    parser.add_list("--images", "PHOTOS", "the table's photos, to find near-duplicates too")
    parser.add_list("--evaluation-images", "PHOTOS", "default: those of --images")
    parser.add("--split", "SPLIT", "the split of TABLE to keep")
    parser.add("--evaluation-split", "EVALUATION_SPLIT", "the splits of the evaluation tables, such as val,test")
    parser.add_reading_flags()
    return remove_overlap


def import_command(parser: Parser) -> Run:
    """Turn the original's image or text LMDBs, npz files or bottom-up TSV files into a region store or a table."""
    from ..original.databases import import_original

    parser.add("source", "SOURCE")
    parser.add("--output-dir", "DIR", "an unfinished import there is continued", required=True)
    parser.add("--answers", "FILE_OR_RUN", "for VQA's texts: ans2label.json, or a run folder")
    parser.add("--task", choices=["vqa", "entailment"], help="for texts that could be either")
    parser.add_selection_flags()
    return import_original


# Training and studies


def train_command(parser: Parser) -> Run:
    """Pre-train or fine-tune a model. A flag beats the recipe. Name the TASK before --help to see its settings."""
    from ..data.extraction import extractor_for
    from ..tasks.registry import TASKS
    from ..tasks.task import COMMON_SETTINGS
    from ..training.arguments import UniterTrainingArguments
    from ..training.run import train_model

    settings = [item for task in TASKS.values() for item in task.settings.items()]

    def main_options(given: argparse.Namespace) -> list[str]:
        own = [name for name in TASKS[given.task].settings if name not in COMMON_SETTINGS] if given.task else []
        return [*MAIN_OPTIONS, *own[:MAIN_SETTINGS]]

    def settings_of_other_tasks(given: argparse.Namespace) -> list[str]:
        return [name for name, _ in settings if given.task and name not in TASKS[given.task].settings]

    parser.usage = "%(prog)s TASK --train TABLE (--regions STORE | --images PHOTOS) --output-dir DIR [options]"
    parser.shorten_help(main_options, settings_of_other_tasks)
    parser.add("task", "TASK", ", ".join(TASKS), choices=list(TASKS))
    parser.add("--model", "MODEL", "a UNITER checkpoint or a BERT-style text model; default: the starter, or MiniLM")
    parser.add("--tokenizer", "NAME_OR_DIR", "in place of the model's own")
    parser.add("--seeds", "N", "one run for each, with their mean and spread", nargs="+", type=int)
    parser.add_split_flags()
    parser.add_reading_flags(list_cells=True)
    parser.add_region_flags()
    parser.add("--recipe", "NAME", "laptop (default), base, large, or a YAML or JSON file")
    parser.add_switch("--lora", "train and save a LoRA adapter")
    parser.add("--lora-rank", "N", "implies --lora; default: 16", type=int)
    parser.add("--teacher", "MODEL", "a checkpoint for the same task, to distil into --model")
    parser.add_switch("--overwrite", "replace an earlier result in the output folder")

    group = parser.add_argument_group("with one of the original's JSON configs as the recipe")
    group.add_argument("--remap", action=NameMapping, metavar="THEIRS=YOURS", help="such as /txt=txt_db; repeatable")
    group.add_argument("--original-gpus", type=int, metavar="N", help="its GPU count; default: the one in its name")
    group.add_argument("--model-config", metavar="JSON", help="the model config of an unconverted --model")
    parser.add_selection_flags()
    parser.add_training_flags(
        UniterTrainingArguments,
        output_dir="where the model goes; the same command again resumes",
        max_steps="updates to train for; default: the recipe's",
        batch_size="examples in an update, over all devices",
        learning_rate="the peak rate",
    )

    group = parser.add_argument_group("task settings")
    for name, setting in settings:
        values: Options = {"nargs": "?", "const": True, "metavar": "BOOL"} if setting.kind is bool else {"metavar": "X"}
        with suppress(argparse.ArgumentError):  # tasks share settings
            group.add_argument(flag(name), help=setting.help.replace("%", "%%"), **values)
    parser.add_runtime_flag()
    parser.add_extractor_flags()

    def run(**options: Any) -> object:
        if "extractor" in options:
            if "regions" in options:
                raise UserError("Extractor options go with --images. A store's regions are already extracted.")
            store, device = Path(options["output_dir"], "regions"), "cpu" if options.get("use_cpu") else None
            options["extractor"] = extractor_for(store, **options["extractor"], device=device)
        return train_model(**options)

    return run


def demo_command(parser: Parser) -> Run:
    """Pre-train a tiny UNITER on drawn scenes, and print its held-out recall beside chance. Nothing is downloaded."""
    from ..training.demo import STEPS, run_demo

    parser.add("--output-dir", "DIR", "keep the scenes, the store and the model here")
    parser.add("--max-steps", "N", "default: %(default)s", type=int, default=STEPS)

    def run(max_steps: int, output_dir: str | None = None) -> object:
        if output_dir:
            return run_demo(output_dir, max_steps)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            return {name: value for name, value in run_demo(scratch, max_steps).items() if name != "model"}

    return run


def shortlist_command(parser: Parser) -> Run:
    """Copy a checkpoint with a shortlist fitted to a table of pairs. Its own weights stay as they are."""
    from ..training.starting import fit_shortlist

    parser.add("model", "MODEL", "a pre-trained or retrieval checkpoint")
    parser.add_list("--data", "TABLE", "rows of `image` and `text`", required=True)
    parser.add_list("--regions", "STORE", "stores or image databases", required=True)
    parser.add("--split", "SPLIT", "a split, several as a,b or all; default: train")
    parser.add("--output-dir", "DIR", required=True)
    parser.add_switch("--overwrite", "replace an earlier result in the output folder")
    parser.add_reading_flags()
    return fit_shortlist


def ablate_command(parser: Parser) -> Run:
    """Train rows of the paper's ablations, and write their table and plot. The same command again resumes."""
    from ..ablation.run import ROWS, run_ablation

    parser.add("study", "STUDY", "a study file, or `scenes` for drawn scenes")
    parser.add("--output-dir", "DIR", required=True)
    parser.add_list("--rows", "ROW", f"default: the study's own, or all that have data, of {', '.join(ROWS)}")
    parser.add("--seeds", "N", "default: 0 1 2", nargs="+", type=int, default=[0, 1, 2])
    return run_ablation


def probe_command(parser: Parser) -> Run:
    """Compare frozen backbones by what a small head can read from their features."""
    from transformers import TrainingArguments

    from ..probing.run import PROBES, run_probe
    from ..probing.segmentation import INSTANCE_HEADS

    parser.usage = "%(prog)s PROBE… --backbone NAME… --images PHOTOS --train TABLE --validation TABLE --output-dir DIR"
    parser.shorten_help(lambda given: MAIN_PROBE_OPTIONS, lambda given: ())
    summary = f"{', '.join(PROBES)}. With several, PROBE=PATH gives a table or photos to one alone"
    parser.add("probe", "PROBE", summary, nargs="+", choices=list(PROBES))
    parser.add("--seeds", "N", "one head for each, with their mean and spread", nargs="+", type=int)
    summary = "[untrained:]MODEL[:LAYER], where MODEL is a Hub name, a folder, or a file of OFA, MoCo v3 or MAE"
    parser.add_list("--backbone", "NAME", summary, dest="backbones", required=True)
    parser.add("--backbone-size", "N", "side of the square that they see; default: 224", type=int)
    parser.add_list("--images", "PHOTOS", "folders or archives, unless the table has the photos or their paths")
    parser.add_split_flags(required=True)
    parser.add_reading_flags()
    parser.add("--groups", "JSON", "for attributes: each group's members")
    parser.add("--recipe", choices=["laptop", "paper"], help="the head's size and training; default: laptop")
    parser.add("--head", choices=INSTANCE_HEADS, help="for instances; default: the recipe's")
    parser.add("--head-width", "N", "for instances and parts", type=int)
    parser.add("--batch-size", "N", "boxes or photos in an update, over all devices", type=int)
    parser.add_switch("--overwrite", "replace results that had other data or options")
    parser.add_training_flags(
        TrainingArguments,
        output_dir="where the heads and the report go",
        max_steps="updates to train each head for; default: the recipe's",
        learning_rate="the peak rate",
    )
    return run_probe


# Running a trained model


def evaluate_command(parser: Parser) -> Run:
    """Score a model on a table. Metrics are in percent."""
    from ..inference.evaluating import evaluate_model

    _add_answering_flags(parser, "the table's validation rows, or else its test rows")
    parser.add_list("--data", "TABLE", required=True)
    parser.add_switch("--shuffle-images", "give every example another photo, as a control")
    parser.add("--group-by", "COLUMN", "also score the rows of each of its values")
    parser.add("--html", "FILE", "also write a page of the scores and the worst mistakes")
    parser.add("--against", "OTHER", "another model: adds the difference, with a 95%% interval")
    parser.add_list("--against-regions", "STORE", "its regions, if it reads other features")
    parser.add("--objectives", "OBJECTIVES", "for a pre-trained model: those to score, such as itm,mlm")
    parser.add_switch("--all-pairs", "retrieval: score every pair jointly, as in the paper")
    return lambda **options: evaluate_model(**_opened(**options))


def predict_command(parser: Parser) -> Run:
    """Predict for a table, for one photo, or for every photo of --images: folders, archives or indexes."""
    from ..data.tables import without_inputs
    from ..inference.predicting import predict

    _add_answering_flags(parser, "every row of a table, and a dataset's test split")
    parser.add_list("--data", "TABLE")
    parser.add_list("--image", "PHOTO", "a photo (two for nlvr2), or its key in --regions")
    parser.add("--text", "TEXT", "the sentence for --image, or for every photo")
    parser.add_list("--choices", "TEXT", "with --text: the answers to choose from")
    parser.add_list("--rationales", "TEXT", "with --text: the rationales to choose from")
    parser.add("--output", "FILE", "the records as .jsonl, .csv or .parquet; or the task's submission format")
    parser.add_switch("--logits", "add every label's logit to each record")

    def run(**options: Any) -> object:
        records = predict(**_opened(**options), keep="output" not in options)
        if "output" in options:
            return {"output": options["output"], "predictions": len(records)}
        return without_inputs(records[0]) if "image" in options else records

    return run


def explain_command(parser: Parser) -> Run:
    """Show the transport plan and the attention between a sentence's words and a photo's regions."""
    from ..inference.explanation import explain

    parser.add("model", "MODEL", "a checkpoint or LoRA adapter of any task")
    parser.add("--image", "PHOTO", required=True)
    parser.add("--text", "TEXT", required=True)
    parser.add("--output", "FILE", "a page (.html) or a picture (.png)", required=True)
    parser.add("--layer", "N", "show this layer's attention, from 1; default: the mean", type=int)
    parser.add("--head", "N", "the same for a head", type=int)
    parser.add_list("--regions", "STORE", "take the photo's regions from here")
    parser.add("--weights", "WEIGHTS", "the bottom-up detector: a Hub name or a file")
    parser.add_device_flags()

    def run(**options: Any) -> object:
        found = explain(**_opened(**options))
        boxes = found.boxes.round().int().tolist()
        words = [
            {"word": word, "region": found.region_names[best], "box": boxes[best]}
            for word, best in zip(found.words, found.best_regions(), strict=True)
        ]
        return {"output": options["output"], "words": words}

    return run


def _add_answering_flags(parser: Parser, default_split: str) -> None:
    parser.add("model", "MODEL", "a checkpoint, adapter or export: a folder, a Hub name or `starter`")
    parser.add_task_flag()
    parser.add_list("--labels", "NAME", "classify by these class names alone; or a text, JSON or table file of them")
    parser.add("--template", "TEXT", "the sentence for each of them; default: 'a photo of {}'")
    parser.add("--split", "SPLIT", f"a split, several as a,b or all; default: {default_split}")
    parser.add("--batch-tokens", "N", "padded tokens in a batch", type=int)
    parser.add("--max-regions", "N", "use only each photo's first N detected regions", type=int)
    parser.add_switch("--bf16", "compute in bfloat16: faster on hardware that has it")
    parser.add("--weights", "WEIGHTS", "the bottom-up detector: a Hub name or a file")
    parser.add_device_flags()
    parser.add_reading_flags(list_cells=True)
    parser.add_region_flags()
    parser.add_selection_flags()


def _opened(model: str, task: str | None = None, weights: str | None = None, **options: Any) -> Options:
    """The options, with the model and the stores opened as their flags say."""
    from ..inference.answering import task_for
    from ..inference.opening import on_device, open_regions
    from ..original.databases import SELECTION_OPTIONS, Selection

    selection = Selection.from_options({name: options.pop(name, None) for name in SELECTION_OPTIONS})
    if selection:  # or the checkpoint's selection holds
        options |= {name: open_regions(options[name], selection) for name in options.keys() & STORE_FLAGS}
    network, processor = on_device(model, task_for(task, options.get("labels")), options.get("device"))
    if weights:
        processor.use_weights(weights)
    return options | {"model": (network, processor)}


# Searching and serving


def index_command(parser: Parser) -> Run:
    """Make a search index of photos and a table's texts, or add to one."""
    from ..search.indexing import build_index

    parser.add("model", "MODEL", "a checkpoint; default: the index's, or the starter", nargs="?")
    parser.add_list("--regions", "STORE", "region stores, image databases or other indexes")
    parser.add_list("--images", "PHOTOS", "folders or archives to extract")
    parser.add_list("--data", "TABLE", "rows with `image`, and any `text` and fields")
    parser.add("--split", "SPLIT", "index only the rows and photos of this split of --data")
    parser.add("--shard", "I/N", "index only this part of --images; --regions unites the parts")
    parser.add("--output-dir", "INDEX", "a new index, or one to add to", required=True)
    parser.add_switch("--prune", "forget the photos that are gone, with their rows")
    parser.add_reading_flags()
    parser.add_device_flags()

    def run(**options: Any) -> object:
        index = build_index(**options)
        return {"index": options["output_dir"], "photos": index.num_photos, "texts": index.num_texts} | index.report

    return run


def search_command(parser: Parser) -> Run:
    """Find the photos that fit a text or look like a photo, or the texts that fit a photo."""
    from ..search.querying import SearchIndex, paths_of, read_queries, verdict

    parser.add("index", "INDEX")
    query = parser.add_mutually_exclusive_group()
    query.add_argument("--text")
    query.add_argument("--image", metavar="PHOTO", help="find texts for a file, or for the key of an indexed photo")
    query.add_argument("--queries", metavar="FILE", help="many texts: one on each line, or a table's column `text`")
    parser.add("--like", "PHOTO", "find photos like this one, which also fit any --text")
    parser.add("--encoding", "NAME", "of that file, such as cp1252; default: UTF-8")
    summary = "such as tag=dog, 'price<20', taken=2024-06, 'count.dog>=1' or folder=2024; repeatable, and enough alone"
    parser.add("--where", "FILTER", summary, action="append")
    parser.add("--min-match", "P", "leave out hits that are less likely to fit", type=float)
    count = parser.add_mutually_exclusive_group()
    count.add_argument("--top-k", type=int, metavar="K", help="hits to give; default: 10")
    count.add_argument("--all", action="store_true", help="all that reach --min-match; default: 0.5")
    parser.add_argument("--no-rerank", dest="rerank", action="store_false", help="rank by the vectors alone")
    parser.add("--model", "MODEL", "where the index's model is now, if it has moved")
    parser.add("--html", "FILE", "also write the hits as a gallery")
    parser.add_list("--images", "PHOTOS", "the photos, if they are not where they were extracted")
    parser.add_switch("--paths", "print only the hits' paths, one on each line")
    parser.add("--copy-to", "DIR", "also copy the hits' files there, replacing nothing")
    parser.add_device_flags()
    output = sys.stdout  # while a command runs, what is printed goes to standard error

    def run(
        index: str, queries: str | None = None, encoding: str | None = None, paths: bool = False, **options: Any
    ) -> object:
        if not (queries or options.keys() & {"text", "like", "image", "where"}):
            raise UserError("Give --text, --like, --image, --queries or --where.")
        if queries and "like" in options:
            raise UserError("--like goes with one --text, and not with --queries.")
        if options.pop("all"):
            options["top_k"] = None
        texts = None if queries is None else read_queries(queries, encoding)
        opened = SearchIndex(index, options.pop("model", None), device=options.pop("device", None))
        if texts is None:
            result = hits = opened.search(**options)
            warning = verdict(hits, by_likeness="like" in options and "text" not in options)
            if warning and not opened.why_nothing_passes(options.get("where"), of_texts="image" in options):
                logger.warning(warning)
        else:
            found = opened.search_many(texts, **options)
            result = [{"text": text, "hits": its} for text, its in zip(texts, found, strict=True)]
            hits = [hit for its in found for hit in its]
        if not paths:
            return result
        output.buffer.writelines(os.fsencode(path) + b"\n" for path in paths_of(hits))  # they need not be UTF-8
        return output.flush()

    return run


def serve_command(parser: Parser) -> Run:
    """Serve indexes and models as a page, and as an HTTP interface."""
    from ..serve.app import TOKEN_VARIABLE, run_server

    parser.add("sources", "MODEL_OR_INDEX", "default: the starter", nargs="*")
    parser.add("--host", "HOST", "default: 127.0.0.1, which only this machine reaches; another needs --token")
    parser.add("--port", "N", "default: 7860", type=int)
    summary = f"what visitors must give; {TOKEN_VARIABLE} keeps it out of the list of processes"
    parser.add_argument("--token", "--password", metavar="SECRET", help=summary)
    parser.add_list("--allow-host", "NAME", "other names that the server goes by", dest="allowed_hosts")
    parser.add_device_flags()
    return run_server


# A checkpoint in another form or place


def convert_command(parser: Parser) -> Run:
    """Write a checkpoint of the original release, VILLA or MMF as an ordinary one."""
    from ..checkpoints.loading import convert_checkpoint
    from ..original.checkpoints import CASED_TOKENIZER

    parser.add("checkpoint", "CHECKPOINT", "a file, a run folder, a tar archive or a URL")
    parser.add("--output-dir", "DIR", required=True)
    parser.add("--config", "JSON", "the original's model config; not needed at base or large size")
    parser.add("--answers", "FILE", "VQA's ans2label.json; default: the run folder's")
    parser.add("--tokenizer", "NAME_OR_DIR", "default: %(default)s", default=CASED_TOKENIZER)
    parser.add("--weights", "NAME_OR_FILE", "the bottom-up detector to read photos with")
    return convert_checkpoint


def export_command(parser: Parser) -> Run:
    """Write a checkpoint as ONNX. `predict`, `evaluate` and the pipelines take the result like any other model."""
    from ..inference.export import export_model

    parser.add("model", "MODEL", "a checkpoint or LoRA adapter: a folder, a Hub name or `starter`")
    parser.add("--output-dir", "DIR", required=True)
    parser.add_switch("--int8", "quantise the encoder: smaller, and less exact")
    parser.add_task_flag()
    return export_model


def push_command(parser: Parser) -> Run:
    """Publish a checkpoint, adapter, export or region store on the Hub. An original checkpoint is converted first."""
    from ..checkpoints.publishing import push_to_hub
    from ..checkpoints.starter import STARTER_TASKS

    parser.add("source", "MODEL", "a folder, `starter`, or a file, archive or URL of the original's")
    parser.add("repo_id", "REPO", "such as your-name/uniter-vqa")
    parser.add_switch("--private", "create it private, and refuse a public one")
    parser.add("--license", "ID", "the licence for the card, such as mit or cc-by-4.0")
    parser.add("--revision", "BRANCH", "default: main")
    parser.add("--commit-message", "TEXT")
    parser.add("--task", choices=STARTER_TASKS, help="which starter; default: retrieval")
    parser.add_switch("--space", "publish the page of `uniter serve` as a Space, with the model inside")
    return push_to_hub
