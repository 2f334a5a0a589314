"""COCO captions to a table for `pretrain` and `retrieval`.

    python coco_captions.py captions_*2014.json --karpathy dataset_coco.json --output coco.jsonl

Karpathy's own dataset_coco.json also works as the only input.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from conversion import Row, argument_parser, convert, json_lines, text_lines

from modeling_uniter.runtime.errors import UserError
from modeling_uniter.runtime.files import read_json


def karpathy_splits(paths: list[Path]) -> dict[int, str]:
    """COCO ids to splits, from dataset_coco.json or from lists named like karpathy_val_images.txt."""
    splits: dict[int, str] = {}
    for path in paths:
        if path.suffix.lower() == ".json":
            splits |= {image["cocoid"]: image["split"] for image in read_json(path)["images"]}
            continue
        names = [name for name in ("train", "val", "test") if name in path.stem.lower()]
        if len(names) != 1:
            raise UserError(f"The name of {path} must contain one of train, val and test.")
        splits |= {int(line.split()[-1]): names[0] for _, line in text_lines(path)}
    return splits


def read_captions(path: Path) -> Iterator[Row]:
    content = read_json(path)
    if "annotations" not in content:
        for image in content["images"]:
            photo = {"image": image["filename"], "coco_id": image["cocoid"], "split": image["split"]}
            yield from ({"id": sentence["sentid"], "text": sentence["raw"]} | photo for sentence in image["sentences"])
        return
    images = {image["id"]: image for image in content["images"]}
    for caption in content["annotations"]:
        image = images[caption["image_id"]]
        photo = {"image": image["file_name"], "coco_id": image["id"], "url": image.get("flickr_url")}
        yield {"id": caption["id"], "text": caption["caption"]} | photo


def rows(captions: list[Path], karpathy: list[Path], splits: Path | None, split: str | None) -> Iterator[Row]:
    by_id = karpathy_splits(karpathy)
    by_name = {PurePosixPath(row["file_name"]).name: row["split"] for row in json_lines(splits)} if splits else {}
    for path in captions:
        for row in read_captions(path):
            # Photos on no Karpathy list, and his `restval`, are training data, as in the paper.
            found = by_name.get(row["image"]) or by_id.get(row["coco_id"], "train" if karpathy else row.get("split"))
            row["split"] = "train" if found == "restval" else found
            if split in (None, row["split"]):
                yield row


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("captions", nargs="+", type=Path)
    parser.add_argument("--karpathy", nargs="+", type=Path, default=[], help="fills the `split` column")
    parser.add_argument("--splits", type=Path, help="your own split: JSON Lines with `file_name` and `split`")
    parser.add_argument("--split", help="keep only this split")
    convert(parser, rows)
