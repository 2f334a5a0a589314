"""`uniter describe` as a function."""

import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tqdm.auto import tqdm

from ..data.extraction import extract_regions
from ..data.store import RegionSource, RegionStore
from ..processing.extractor_base import Extractor
from ..processing.extractors import EXTRACTORS, load_extractor
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.outputs import OwnedFolder
from ..runtime.processes import on_main
from .layout import Layout, layout_of, plain_names
from .phrases import Phrases
from .questions import Questions
from .speaker import KINDS
from .statements import Statements
from .wording import Wording

Row = dict[str, object]

TABLES = ("pretrain", "referring", "vqa", "foils")
DRAWN_KINDS = (*KINDS, "place", "place", "number")  # for each photo, in each table


def describe_regions(
    regions: PathLike | RegionSource | None = None,
    output_dir: PathLike | None = None,
    *,
    images: PathLike | Sequence[PathLike] | None = None,
    extractor: str | Extractor | None = None,
    seed: int = 0,
) -> dict[str, object]:
    """Write rule-made tables about a detector's boxes, and return their counts of rows.

    Args:
        regions: A store whose regions have a detector's classes, or its path.
        output_dir: Where `pretrain.jsonl`, `referring.jsonl`, `vqa.jsonl` and `foils.jsonl` go.
        images: In place of `regions`, photos to extract into `output_dir/regions`.
        extractor: For `images`, if not the default.
        seed: Another gives other facts and wordings.
    """
    if output_dir is None or (regions is None) == (images is None) or (extractor and images is None):
        raise UserError("Give --output-dir, and either --regions, or --images with any extractor.")
    folder = OwnedFolder(output_dir, "describe")
    folder.require_free(f"{name}.jsonl" for name in TABLES)
    if images is not None:
        regions = extract_regions(images, folder.path / "regions", extractor, shared=True)
    store = regions if isinstance(regions, RegionSource) else RegionStore(str(regions))
    rows = on_main(lambda: _write_tables(store, folder, seed))
    return {"output_dir": str(output_dir), "regions": store.name, "photos": len(store), "rows": rows}


def _write_tables(store: RegionSource, folder: OwnedFolder, seed: int) -> dict[str, int]:
    if not store.class_names or not store.catalog["has_class_probs"].to_numpy().any():
        raise UserError(f"{store.name} has no detector's classes to describe. Extract with the default extractor.")
    keys = [key for key, has in zip(store, store.catalog["has_class_probs"].to_pylist(), strict=True) if has]
    names, counts = plain_names(store.class_names), Counter(dict.fromkeys(TABLES, 0))
    # A detector lists classes that it never finds, so only those found somewhere are said to be absent.
    found = tuple(sorted({thing.name for key in keys for thing in layout_of(store[key], names).things}))
    settings = {name: value for name, value in (store.extractor or {}).items() if value is not None}
    reads_text = (kind := EXTRACTORS.get(str(settings.get("name")))) is not None and kind.reads_text
    text_vectors = load_extractor(**settings).text_vectors if reads_text else None  # type: ignore[arg-type]
    with folder.draft() as draft:
        with ExitStack() as stack:
            files = {
                name: stack.enter_context((draft / f"{name}.jsonl").open("w", encoding="utf-8")) for name in TABLES
            }
            for key in tqdm(keys, "Describing", unit="photo", delay=2):
                layout = replace(layout_of(regions := store[key], names, text_vectors), classes=found)
                rows = _rows(layout, regions, names, random.Random(f"{seed} {key}"))
                for table, row in {(table, row["text"]): (table, row) for table, row in rows}.values():
                    print(json.dumps({"image": key} | row, ensure_ascii=False), file=files[table])
                    counts[table] += 1
        if not counts["pretrain"]:
            raise UserError(
                f"The detector is sure of too little in {store.name} to describe it. Try another --detector."
            )
        folder.install(draft)
    return dict(counts)


def _rows(
    layout: Layout, regions: Regions, names: Sequence[str | None], rng: random.Random
) -> Iterator[tuple[str, Row]]:
    def statement(about: Layout, kind: str, seed: float) -> Row | None:
        texts = Statements(about, Wording(random.Random(seed))).attempt(kind)
        return {"text": texts[0], "foil": texts[1]} if texts else None

    for kind in DRAWN_KINDS:
        if row := statement(layout, kind, rng.random()):
            yield "foils", row | {"kind": kind}
        if row := statement(layout, kind, seed := rng.random()):
            renamed = layout.other_names(rng) if kind != "colour" and rng.random() < 0.5 else {}
            twin = statement(layout.mirrored().renamed(renamed), kind, seed)
            columns = [[names.index(old), names.index(new)] for old, new in renamed.items()]
            yield "pretrain", row | {"kind": kind, "twin": twin and twin | {"renamed": columns}}
        if phrase := Phrases(layout, Wording(rng)).attempt(kind):
            box = [round(edge, 2) for edge in regions.boxes[phrase[1].region].tolist()]
            yield "referring", {"text": phrase[0], "box": box, "kind": kind}
        if asked := Questions(layout, Wording(rng)).attempt(kind):
            yield "vqa", {"text": asked[0], "answers": [asked[1]], "kind": kind}
