"""`uniter describe` as a function."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice, permutations

import torch
from torch.nn import functional
from tqdm.auto import tqdm

from ..data.examples import Examples
from ..data.extraction import extract_regions
from ..data.store import RegionSource, RegionStore
from ..data.tables import IMAGE, TEXT, TableSource, as_tables
from ..processing.extractor_base import EXTRACTORS, Extractor, load_extractor
from ..runtime.errors import UserError
from ..runtime.files import OwnedFolder, PathLike
from ..runtime.processes import on_main
from .layout import Layout, TextVectors, annotated_layout, layout_of, plain_names
from .readings import WORD, Lexicon, Readings, Row
from .statements import KINDS, Claims, NothingToSay, Phrases, Questions, Statements, holds, said
from .wording import Wording, word_lists

TABLES = ("pretrain", "referring", "vqa", "foils")
DRAWN_KINDS = (*KINDS, "place", "place", "number")  # for each photo, in each table
SEARCHED_KINDS = ("place", "number", "presence", "presence", "absence")
READING_SHARES = {"rule_made": 0.66, "asked": 0.05, "captions": 0.11, "texts": 0.14, "unreadable": 0.04}
READINGS_PER_PHOTO = 130
# A search's photos are drawn from a pool by their rank, with as many among the first ten as among the next ninety.
SEARCH_POOL, SEARCH_PHOTOS = 2500, 28
CAPTION_POOL, CAPTION_RIVALS = 300, 8  # a larger pool would hold photos that the caption fits too
EXPECTED, LIKELY = 12, 0.15
MOSTLY_SAID = 0.6  # of a text's words. With so many in a photo's captions, it may well be true of that photo


def describe_regions(
    regions: PathLike | RegionSource | None = None,
    output_dir: PathLike | None = None,
    *,
    images: PathLike | Sequence[PathLike] | None = None,
    extractor: str | Extractor | None = None,
    annotated: PathLike | None = None,
    captions: TableSource | None = None,
    texts: TableSource | None = None,
    max_photos: int | None = None,
    seed: int = 0,
) -> dict[str, object]:
    """Write rule-made tables about the boxes of a store, and return their counts of rows.

    Args:
        regions: A store whose regions have a detector's classes or people's names, or its path.
        output_dir: Where `pretrain.jsonl`, `referring.jsonl`, `vqa.jsonl` and `foils.jsonl` go.
        images: In place of `regions`, photos to extract into `output_dir/regions`.
        extractor: For `images`, if not the default.
        annotated: A store of the same photos' boxes as people drew and named them, to be believed over the detector.
        captions: Tables of `image` and `text`. They tell of things that have no box, and add the two tables that
            make a starter: `readings.jsonl` and `searches.jsonl`.
        texts: Tables of more `text` for `readings.jsonl`, such as questions and referring phrases.
        max_photos: Describe only so many, drawn at random.
        seed: Another gives other facts and wordings.
    """
    if output_dir is None or (regions is None) == (images is None) or (extractor and images is None):
        raise UserError("Give --output-dir, and either --regions, or --images with any extractor.")
    if texts is not None and captions is None:
        raise UserError("--texts does nothing without --captions. Add those, or leave it out.")
    folder = OwnedFolder(output_dir, "describe")
    folder.require_free(f"{name}.jsonl" for name in (*TABLES, *("readings", "searches") * (captions is not None)))
    if images is not None:
        regions = extract_regions(images, folder.path / "regions", extractor, shared=True)
    store = regions if isinstance(regions, RegionSource) else RegionStore(str(regions))

    def write() -> dict[str, int]:
        truth = RegionStore(annotated) if annotated else store if store.without_photos else None
        describer = Describer(store, truth, _texts_by_photo(captions), seed, max_photos)
        tables: dict[str, Iterable[Row]] = dict(describer.about_each_photo())
        if not tables["pretrain"]:
            raise UserError(f"The detector is sure of too little in {store.name}. Try another --detector.")
        if captions is not None:
            others = [text for own in _texts_by_photo(texts).values() for text in own]
            tables |= {"readings": describer.readings(others), "searches": describer.searches()}
        counts = dict.fromkeys(tables, 0)
        with folder.draft() as draft:
            for name, rows in tables.items():
                with (draft / f"{name}.jsonl").open("w", encoding="utf-8") as file:
                    for row in rows:
                        print(json.dumps(row, ensure_ascii=False), file=file)
                        counts[name] += 1
            folder.install(draft)
        return counts

    return {"output_dir": str(output_dir), "regions": store.name, "photos": len(store), "rows": on_main(write)}


def _texts_by_photo(tables: TableSource | None) -> dict[str, list[str]]:
    found = defaultdict(list)
    if tables is not None:
        columns = (IMAGE, replace(TEXT, stand_in=None, one_example_each=True))
        rows = Examples.read("describe", as_tables(tables, None, None, "train"), columns)
        for image, text in zip(rows.each("image"), rows.each("text"), strict=True):
            found[image].append(text)
    return dict(found)


class Describer:
    """`truth` has people's boxes of the store's photos, if there are any."""

    def __init__(
        self,
        store: RegionSource,
        truth: RegionSource | None,
        captions: Mapping[str, list[str]],
        seed: int,
        max_photos: int | None,
    ) -> None:
        self.store, self.captions, self.seed, self.rng = store, captions, seed, random.Random(seed)
        self.names = plain_names(store.class_names or [])
        has_classes = store.catalog["has_class_probs"].to_pylist()
        keys = [key for key, has in zip(store, has_classes, strict=True) if (key in truth if truth else has)]
        if not keys or not (truth or self.names):
            cause = f"no photo of {truth.name}" if truth else "no detector's classes to describe"
            raise UserError(f"{store.name} has {cause}. Extract the photos with the default extractor.")
        keys = self.rng.sample(keys, max_photos) if max_photos and max_photos < len(keys) else keys
        self.layouts = {
            key: annotated_layout(truth[key], ()) if truth else layout_of(store[key], self.names, self.text_vectors)
            for key in keys
        }
        # A detector lists classes that it never finds, so only those found somewhere are said to be absent.
        classes = tuple(sorted({thing.name for layout in self.layouts.values() for thing in layout.things}))
        self.lexicon = Lexicon(classes, (text for texts in captions.values() for text in texts))
        words = frozenset([*self.lexicon.open, *self.lexicon.loose])
        for key, layout in self.layouts.items():
            self.layouts[key] = replace(layout, classes=classes)
            if key in captions:
                self.layouts[key] = self.with_captions(replace(self.layouts[key], words=words), captions[key])
        self.expect()
        self.mentions = [name for layout in self.layouts.values() for name in sorted(layout.mentioned)]

    @cached_property
    def text_vectors(self) -> TextVectors | None:
        settings = {name: value for name, value in (self.store.extractor or {}).items() if value is not None}
        reads_text = (kind := EXTRACTORS.get(str(settings.get("name")))) is not None and kind.reads_text
        return load_extractor(**settings).text_vectors if reads_text else None  # type: ignore[arg-type]

    def with_captions(self, layout: Layout, captions: Sequence[str]) -> Layout:
        """What a caption names is there."""
        lexicon, people = self.lexicon, set(word_lists("nouns")["people"])
        named = {one.name for text in captions for one in lexicon.mentions(text)}
        hinted = {lexicon.names.get(word, word) for name in named for word in name.split()}
        sure = named & layout.words
        for name in lexicon.loose:  # captions leave out most of a crowd, and often call a man a person
            its_class = sum(thing.name in lexicon.classes_of[name] for thing in layout.things)
            if its_class > 2 or (
                its_class and ((name in people and not people & sure) or len(lexicon.classes_of[name]) > 1)
            ):
                hinted.add(name)
        return replace(layout, mentioned=frozenset(sure), doubtful=layout.doubtful | (hinted & layout.words) | sure)

    def expect(self) -> None:
        """Captions leave much out. What they often name beside a photo's things is not taken to be absent from it."""
        beside: dict[str, Counter[str]] = defaultdict(Counter)
        photos = Counter(name for layout in self.layouts.values() for name in (*layout.groups, *layout.mentioned))
        for layout in self.layouts.values():
            for one, other in permutations([*layout.groups, *sorted(layout.mentioned)], 2):
                beside[one][other] += 1
        usual = {name: [other for other, _ in counts.most_common(EXPECTED)] for name, counts in beside.items()}
        likely = {
            name: {other for other, n in counts.items() if n > 2 + LIKELY * photos[name]}
            for name, counts in beside.items()
        }
        for key, layout in self.layouts.items():
            there = (*layout.groups, *sorted(layout.mentioned))
            expected = dict.fromkeys(other for name in there for other in usual.get(name, ()))
            unsure = {other for name in there for other in likely.get(name, ())} & layout.words - {*self.lexicon.loose}
            self.layouts[key] = replace(layout, expected=tuple(expected), doubtful=layout.doubtful | unsure)

    def about_each_photo(self) -> dict[str, list[Row]]:
        tables: dict[str, list[Row]] = {name: [] for name in TABLES}
        for key, layout in tqdm(self.layouts.items(), "Describing", unit="photo", delay=2):
            rows = self.about(key, layout, random.Random(f"{self.seed} {key}"))
            for table, row in {(table, row["text"]): (table, row) for table, row in rows}.values():
                tables[table].append({"image": key} | row)
        return tables

    def about(self, key: str, layout: Layout, rng: random.Random) -> Iterator[tuple[str, Row]]:
        def statement(about: Layout, kind: str, seed: float) -> Row | None:
            texts = Statements(about, Wording(random.Random(seed))).attempt(kind)
            return {"text": texts[0], "foil": texts[1]} if texts else None

        size = [self.store.catalog[side][self.store.row_of(key)].as_py() for side in ("width", "height")] * 2
        for kind in DRAWN_KINDS:
            if row := statement(layout, kind, seed := rng.random()):
                yield "foils", row | {"kind": kind}
                if {*layout.classes} <= {*self.names} and not layout.words:
                    renamed = layout.other_names(rng) if kind != "colour" and rng.random() < 0.5 else {}
                    twin = statement(layout.mirrored().renamed(renamed), kind, seed)
                    columns = [[self.names.index(old), self.names.index(new)] for old, new in renamed.items()]
                    row["twin"] = twin and twin | {"renamed": columns}
                yield "pretrain", row | {"kind": kind}
            if phrase := Phrases(layout, Wording(rng)).attempt(kind):
                box = [round(edge * side, 2) for edge, side in zip(phrase[1].box, size, strict=True)]
                yield "referring", {"text": phrase[0], "box": box, "kind": kind}
            if asked := Questions(layout, Wording(rng)).attempt(kind):
                yield "vqa", {"text": asked[0], "answers": [asked[1]], "kind": kind}
        for text, answer in Questions(layout, Wording(rng)).about_mentions(self.mentions):
            yield "vqa", {"text": text, "answers": [answer], "kind": "presence" if answer == "yes" else "absence"}

    def readings(self, others: Sequence[str]) -> Iterator[Row]:
        """They are about no photo. Each row names one, as every table's does."""
        captions = [text for texts in self.captions.values() for text in texts]
        reader, rng = Readings(self.lexicon, captions, self.rng), self.rng
        makers = {
            "rule_made": reader.rule_made,
            "asked": reader.asked,
            "captions": lambda: reader.written(rng.choice(captions)),
            "texts": lambda: reader.written(rng.choice(others or captions)),
            "unreadable": reader.unreadable,
        }
        for key in islice(cycle(self.layouts), READINGS_PER_PHOTO * min(len(self.layouts), SEARCH_POOL)):
            (maker,) = rng.choices(list(READING_SHARES), list(READING_SHARES.values()))
            yield {"image": key} | makers[maker]()

    def searches(self) -> Iterator[Row]:
        """Photos that compete for one sentence, each with whether it `is_true` of them. Without pixels, none can.

        They are chosen by what a model sees of them and not by their labels, so a probability learnt from them is true.
        """
        if self.text_vectors is None:
            return
        keys = self.rng.sample(list(self.layouts), min(len(self.layouts), SEARCH_POOL))
        photos = [self.store[key] for key in keys]
        looks = functional.normalize(torch.stack([photo.features[0].float() for photo in photos]))
        suspected = torch.stack(
            [photo.class_probs.float().amax(0) for photo in photos if photo.class_probs is not None]
        )
        noise = torch.Generator().manual_seed(self.seed)

        searched = {said(claims, Wording(self.rng)): claims for key in keys for claims in self.searched(key)}
        for (text, claims), vector in zip(searched.items(), self.text_vectors(list(searched)), strict=True):
            wanted = [self.names.index(one.name) for one in claims if one.least and one.name in self.names]
            scores = (suspected[:, wanted] + 0.01).log().sum(1) + 40 * looks @ vector
            order = (scores + 0.5 * torch.randn(len(keys), generator=noise)).argsort(descending=True)
            for key in self.by_rank([keys[place] for place in order], SEARCH_PHOTOS):
                if (label := holds(claims, self.layouts[key])) is not None:
                    yield {"image": key, "text": text, "is_true": label}

        written = {text: key for key in keys for text in self.captions.get(key, ())}
        written |= {
            part: key for text, key in written.items() if (part := self.part_of(text)) and self.rng.random() < 0.4
        }
        stems = {key: self.stems(" ".join(self.captions.get(key, ()))) for key in keys}
        for (text, own), vector in zip(written.items(), self.text_vectors(list(written)), strict=True):
            pool = torch.randperm(len(keys), generator=noise)[:CAPTION_POOL]
            rivals = [keys[place] for place in pool[(looks[pool] @ vector).argsort(descending=True)]]
            for key in dict.fromkeys([own, *self.by_rank(rivals, CAPTION_RIVALS)]):
                said_of_it = len(self.stems(text) & stems[key]) / max(len(self.stems(text)), 1)
                if not MOSTLY_SAID <= said_of_it < 1:
                    yield {"image": key, "text": text, "is_true": said_of_it == 1}

    def stems(self, text: str) -> set[str]:
        lexicon = self.lexicon
        words = set(WORD.findall(text.lower())) - lexicon.stops - lexicon.leading
        return {lexicon.names.get(word, word[:4]) for word in words}

    def part_of(self, caption: str) -> str | None:
        """Its first few words, as people type a search."""
        ends = [one.end for one in self.lexicon.mentions(caption)]
        parts = [caption[:end] for end in ends[:2] if 1 < len(self.stems(caption[:end])) < 4]
        return parts[-1].lower() if parts else None

    def searched(self, key: str) -> Iterator[Claims]:
        for kind in SEARCHED_KINDS:
            try:
                yield Statements(self.layouts[key], Wording(self.rng)).claims(kind)[0]
            except NothingToSay:
                continue

    def by_rank(self, ranked: Sequence[str], count: int) -> list[str]:
        return list(dict.fromkeys(ranked[int((len(ranked) + 1) ** self.rng.random()) - 1] for _ in range(count)))
