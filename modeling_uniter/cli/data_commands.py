"""The commands that make stores and tables, turn a checkpoint into another form, or publish."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..checkpoints.loading import convert_checkpoint
from ..checkpoints.publishing import push_to_hub
from ..checkpoints.starter import STARTER_TASKS
from ..data.extraction import extract_photos, extract_regions, extractor_for
from ..data.splits import remove_overlap
from ..data.store import RegionStore
from ..inference.export import export_model
from ..inference.inputs import open_regions
from ..original.checkpoints import CASED_TOKENIZER
from ..original.importing import import_original
from ..sentences.describing import describe_regions
from ..tasks.registry import TASKS
from .parser import Parser, Run, pop_extractor_settings


def extract_command(parser: Parser) -> Run:
    """Turn folders and archives of photos into a region store."""
    parser.add_argument("photos", nargs="*", metavar="PHOTOS", help="folders, or tar or zip archives")
    parser.add_argument("--output-dir", required=True, metavar="STORE", help="a new store, or one to bring up to date")
    parser.add_argument("--boxes", metavar="TABLE", help="your own boxes: columns `image` and `boxes` (or `box`)")
    parser.add_switch("--without-photos", "store --boxes alone; its rows also have `width`, `height` and `names`")
    parser.add_argument("--shard", metavar="I/N", help="take one of N parts of the photos, for a store of its own")
    parser.add_device_flag()
    parser.add_reading_flags()
    parser.add_extractor_flags()
    return _extract


def _extract(output_dir: str, photos: Sequence[str] = (), device: str | None = None, **options: Any) -> object:
    settings = pop_extractor_settings(options)
    if options.get("without_photos") or not photos:
        store = extract_regions(photos, output_dir, next(iter(settings), None), **options, shared=True)
        return {"store": output_dir, "photos": len(store), "boxes": int(store.catalog["num_regions"].to_numpy().sum())}
    options.pop("without_photos", None)
    extractor = extractor_for(output_dir, settings.pop("name", None), **settings, device=device)
    report = extract_photos(photos, output_dir, extractor, **options, shared=True)
    return {"store": output_dir, "photos": len(RegionStore(output_dir))} | report.summary()


def describe_command(parser: Parser) -> Run:
    """Write rule-made statements, referring phrases and questions about the boxes that a detector finds."""
    parser.add_list("--regions", "STORE", "region stores; they unite")
    parser.add_list("--images", "PHOTOS", "folders or archives to extract into DIR/regions first")
    parser.add_argument("--output-dir", required=True, metavar="DIR")
    parser.add_argument("--annotated", metavar="STORE", help="the same photos' boxes as people drew and named them")
    parser.add_list("--captions", "TABLE", "people's captions; they add the two tables that make a starter")
    parser.add_list("--texts", "TABLE", "more sentences to learn to read, such as questions")
    parser.add_argument("--max-photos", type=int, metavar="N", help="describe only so many, drawn at random")
    parser.add_argument("--seed", type=int, metavar="N", help="another gives other facts and wordings; default: 0")
    parser.add_extractor_flags()
    return _describe


def _describe(output_dir: str, regions: list[str] | None = None, **options: Any) -> object:
    if settings := pop_extractor_settings(options):
        options["extractor"] = extractor_for(Path(output_dir, "regions"), settings.pop("name", None), **settings)
    return describe_regions(open_regions(regions), output_dir, **options)


def filter_command(parser: Parser) -> Run:
    """Drop from a pre-training table every photo of the evaluation tables, and report the counts."""
    parser.add_argument("data", metavar="TABLE")
    parser.add_list("--evaluation", "TABLE", required=True)
    parser.add_argument("--output", required=True, metavar="FILE", help="the JSON Lines table to write")
    parser.add_list("--images", "PHOTOS", "the table's photos, to find near-duplicates too")
    parser.add_list("--evaluation-images", "PHOTOS", "default: those of --images")
    parser.add_argument("--split", help="the split of TABLE to keep")
    parser.add_argument("--evaluation-split", help="the splits of the evaluation tables, such as val,test")
    parser.add_reading_flags()
    return remove_overlap


def import_command(parser: Parser) -> Run:
    """Turn the original's image or text LMDBs, npz files or bottom-up TSV files into a region store or a table."""
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("--output-dir", required=True, metavar="DIR", help="an unfinished import there is continued")
    parser.add_argument("--answers", metavar="FILE_OR_RUN", help="for VQA's texts: ans2label.json, or a run folder")
    parser.add_argument("--task", choices=["vqa", "entailment"], help="for texts that could be either")
    parser.add_selection_flags()
    return import_original


def convert_command(parser: Parser) -> Run:
    """Write a checkpoint of the original release, VILLA or MMF as an ordinary one."""
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a file, a run folder, a tar archive or a URL")
    parser.add_argument("--output-dir", required=True, metavar="DIR")
    parser.add_argument(
        "--config", metavar="JSON", help="the original's model config; not needed at base or large size"
    )
    parser.add_argument("--answers", metavar="FILE", help="VQA's ans2label.json; default: the run folder's")
    parser.add_argument("--tokenizer", default=CASED_TOKENIZER, metavar="NAME_OR_DIR", help="default: %(default)s")
    parser.add_argument("--weights", metavar="NAME_OR_FILE", help="the bottom-up detector to read photos with")
    return convert_checkpoint


def export_command(parser: Parser) -> Run:
    """Write a checkpoint as ONNX. `predict`, `evaluate` and the pipelines take the result like any other model."""
    parser.add_argument(
        "model", metavar="MODEL", help="a checkpoint or LoRA adapter: a folder, a Hub name or `starter`"
    )
    parser.add_argument("--output-dir", required=True, metavar="DIR")
    parser.add_switch("--int8", "quantise the encoder: smaller, and less exact")
    parser.add_argument("--task", choices=list(TASKS), help="default: the checkpoint's own")
    return export_model


def push_command(parser: Parser) -> Run:
    """Publish a checkpoint, adapter, export or region store on the Hub. An original checkpoint is converted first."""
    parser.add_argument(
        "source", metavar="MODEL", help="a folder, `starter`, or a file, archive or URL of the original's"
    )
    parser.add_argument("repo_id", metavar="REPO", help="such as your-name/uniter-vqa")
    parser.add_switch("--private", "create it private, and refuse a public one")
    parser.add_argument("--license", metavar="ID", help="the licence for the card, such as mit or cc-by-4.0")
    parser.add_argument("--revision", metavar="BRANCH", help="default: main")
    parser.add_argument("--commit-message", metavar="TEXT")
    parser.add_argument("--task", choices=STARTER_TASKS, help="which starter; default: retrieval")
    parser.add_switch("--space", "publish the page of `uniter serve` as a Space, with the model inside")
    return push_to_hub
