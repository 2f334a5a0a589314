"""The commands that make and query search indexes."""

from typing import Any

from ..search.indexing import build_index
from ..search.querying import SearchIndex
from ..training.shortlisting import fit_shortlist
from .parser import Parser, Run


def index_command(parser: Parser) -> Run:
    """Make a search index of photos and a table's texts, or add to one."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a checkpoint; default: the index's, or the starter")
    parser.add_list("--regions", "STORE", "region stores or image databases")
    parser.add_list("--images", "PHOTOS", "folders or archives to extract")
    parser.add_list("--data", "TABLE", "rows with `image`, and any `text` and fields")
    parser.add_argument("--split", help="index only the rows and photos of this split of --data")
    parser.add_argument("--output-dir", required=True, metavar="INDEX", help="a new index, or one to add to")
    parser.add_reading_flags()
    return _index


def _index(**options: Any) -> object:
    index = build_index(**options)
    return {"index": options["output_dir"], "photos": index.num_photos, "texts": index.num_texts} | index.report


def search_command(parser: Parser) -> Run:
    """Find the photos that fit a text, or the texts that fit a photo."""
    parser.add_argument("index", metavar="INDEX")
    query = parser.add_mutually_exclusive_group(required=True)
    query.add_argument("--text")
    query.add_argument("--image", metavar="PHOTO", help="a file, or the key of an indexed photo")
    parser.add_argument("--top-k", type=int, metavar="K", help="hits to give; default: 10")
    parser.add_argument("--no-rerank", dest="rerank", action="store_false", help="rank by the vectors alone")
    parser.add_argument("--model", help="where the index's model is now, if it has moved")
    parser.add_argument("--html", metavar="FILE", help="also write the hits as a gallery")
    parser.add_list("--images", "PHOTOS", "its photos, if the index came from a store")
    return lambda index, model=None, **query: SearchIndex(index, model).search(**query)


def shortlist_command(parser: Parser) -> Run:
    """Copy a checkpoint with a shortlist fitted to a table of pairs. Its own weights stay as they are."""
    parser.add_argument("model", metavar="MODEL", help="a pre-trained or retrieval checkpoint")
    parser.add_list("--data", "TABLE", "rows of `image` and `text`", required=True)
    parser.add_list("--regions", "STORE", "stores or image databases", required=True)
    parser.add_argument("--split", help="a split, several as a,b or all; default: train")
    parser.add_argument("--output-dir", required=True, metavar="DIR")
    parser.add_switch("--overwrite", "replace an earlier result in the output folder")
    parser.add_reading_flags()
    return fit_shortlist
