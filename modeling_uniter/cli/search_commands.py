"""The commands that make and query search indexes."""

import logging
import os
import sys
from functools import partial
from typing import Any, TextIO

from ..runtime.errors import UserError
from ..search.querying import SearchIndex, paths_of, read_queries, verdict
from .parser import Parser, Run

logger = logging.getLogger(__name__)


def index_command(parser: Parser) -> Run:
    """Make a search index of photos and a table's texts, or add to one."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a checkpoint; default: the index's, or the starter")
    parser.add_list("--regions", "STORE", "region stores, image databases or other indexes")
    parser.add_list("--images", "PHOTOS", "folders or archives to extract")
    parser.add_list("--data", "TABLE", "rows with `image`, and any `text` and fields")
    parser.add_argument("--split", help="index only the rows and photos of this split of --data")
    parser.add_argument("--shard", metavar="I/N", help="index only this part of --images; --regions unites the parts")
    parser.add_argument("--output-dir", required=True, metavar="INDEX", help="a new index, or one to add to")
    parser.add_switch("--prune", "forget the photos that are gone, with their rows")
    parser.add_reading_flags()
    parser.add_device_flag()
    return _index


def _index(**options: Any) -> object:
    from ..search.indexing import build_index  # it brings PyTorch

    index = build_index(**options)
    return {"index": options["output_dir"], "photos": index.num_photos, "texts": index.num_texts} | index.report


def search_command(parser: Parser) -> Run:
    """Find the photos that fit a text or look like a photo, or the texts that fit a photo."""
    parser.add_argument("index", metavar="INDEX")
    query = parser.add_mutually_exclusive_group()
    query.add_argument("--text")
    query.add_argument("--image", metavar="PHOTO", help="find texts for a file, or for the key of an indexed photo")
    query.add_argument("--queries", metavar="FILE", help="many texts: one on each line, or a table's column `text`")
    parser.add_argument("--like", metavar="PHOTO", help="find photos like this one, which also fit any --text")
    parser.add_argument("--encoding", metavar="NAME", help="of that file, such as cp1252; default: UTF-8")
    summary = "such as tag=dog, 'price<20', taken=2024-06, 'count.dog>=1' or folder=2024; repeatable, and enough alone"
    parser.add_argument("--where", action="append", metavar="FILTER", help=summary)
    parser.add_argument("--min-match", type=float, metavar="P", help="leave out hits that are less likely to fit")
    count = parser.add_mutually_exclusive_group()
    count.add_argument("--top-k", type=int, metavar="K", help="hits to give; default: 10")
    count.add_argument("--all", action="store_const", const=True, help="all that reach --min-match; default: 0.5")
    parser.add_argument("--no-rerank", dest="rerank", action="store_false", help="rank by the vectors alone")
    parser.add_argument("--model", help="where the index's model is now, if it has moved")
    parser.add_argument("--html", metavar="FILE", help="also write the hits as a gallery")
    parser.add_list("--images", "PHOTOS", "the photos, if they are not where they were extracted")
    parser.add_switch("--paths", "print only the hits' paths, one on each line")
    parser.add_argument("--copy-to", metavar="DIR", help="also copy the hits' files there, replacing nothing")
    parser.add_device_flag()
    return partial(_search, sys.stdout)  # while a command runs, what is printed goes to standard error


def _search(
    output: TextIO,
    index: str,
    model: str | None = None,
    queries: str | None = None,
    encoding: str | None = None,
    paths: bool = False,
    device: str | None = None,
    **options: Any,
) -> object:
    if not (queries or options.keys() & {"text", "like", "image", "where"}):
        raise UserError("Give --text, --like, --image, --queries or --where.")
    texts = None if queries is None else read_queries(queries, encoding)
    if queries and "like" in options:
        raise UserError("--like goes with one --text, and not with --queries.")
    options |= {"top_k": None} if options.pop("all", False) else {}
    opened = SearchIndex(index, model, device=device)
    found = [opened.search(**options)] if texts is None else opened.search_many(texts, **options)
    if (
        texts is None
        and (warning := verdict(found[0], "like" in options and "text" not in options))
        and not opened.why_nothing_passes(options.get("where"))
    ):
        logger.warning(warning)
    if paths:  # as the system spells them, which need not be UTF-8
        output.buffer.writelines(
            os.fsencode(path) + b"\n" for path in paths_of([hit for hits in found for hit in hits])
        )
        return output.flush()
    return (
        found[0] if texts is None else [{"text": text, "hits": hits} for text, hits in zip(texts, found, strict=True)]
    )


def shortlist_command(parser: Parser) -> Run:
    """Copy a checkpoint with a shortlist fitted to a table of pairs. Its own weights stay as they are."""
    from ..training.starting import fit_shortlist  # it brings Trainer, which takes seconds to import

    parser.add_argument("model", metavar="MODEL", help="a pre-trained or retrieval checkpoint")
    parser.add_list("--data", "TABLE", "rows of `image` and `text`", required=True)
    parser.add_list("--regions", "STORE", "stores or image databases", required=True)
    parser.add_argument("--split", help="a split, several as a,b or all; default: train")
    parser.add_argument("--output-dir", required=True, metavar="DIR")
    parser.add_switch("--overwrite", "replace an earlier result in the output folder")
    parser.add_reading_flags()
    return fit_shortlist
