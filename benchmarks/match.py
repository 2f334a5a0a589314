"""Fits the weights of a hit's `match` on the sample's `train` photos, and tests the shipped ones on its `val` photos.

    python benchmarks/match.py SAMPLE STORE [--test]

The lists of things are model-written. A thing counts as absent if no caption of the sample names it.
"""

import argparse
import json
import random
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from modeling_uniter import RegionStore, SearchIndex, build_index
from modeling_uniter.search.matches import text_terms

ABSENT = """accordion, alligator, anvil, armadillo, astronaut, bagpipes, banjo, beaver, blacksmith, bulldozer,
butterfly, cactus, camel, cannon, cheetah, chessboard, crocodile, dinosaur, dolphin, dragonfly, drum kit, frog,
galaxy, gondola, gorilla, hamster, harp, hedgehog, hippopotamus, hovercraft, iceberg, igloo, koala, ladybird, llama,
lobster, meerkat, otter, parachute, pyramid, raccoon, rhinoceros, scorpion, seahorse, sewing machine, shark, snail,
snake, sombrero, spaceship, squirrel, starfish, stethoscope, telescope, tornado, trombone, trumpet, tuba, walrus,
whale, wolf, x-ray"""
TEST_ABSENT = """penguin, kangaroo, violin, volcano, submarine, octopus, saxophone, windmill, jellyfish, tiger,
microscope, flamingo, panda, typewriter, hot air balloon, waterfall, tortoise, cello, peacock, totem pole, sloth,
wheelbarrow, chameleon, treadmill, crab, porcupine, xylophone, catapult, moose, chainsaw, lion, owl, harmonica,
abacus, eagle"""
PRESENT = """beach, kitchen, bathroom, snow, street, field, water, grass, ocean, plate, table, desk, wave, building,
sign, tower, computer, mountain, bedroom, restaurant, baby, boy, girl, man, woman, child, suit, hat, mirror, window,
tree, flower, fence, road, court, runway, station, salad, fruit, ramp, dog, cat, horse, elephant, zebra, giraffe, cow,
sheep, bird, bear, bus, train, truck, boat, motorcycle, airplane, pizza, cake, sandwich, banana, laptop, phone,
umbrella, kite, frisbee, skateboard, surfboard, toilet, clock, bench, bed, couch, vase, tie, hydrant, suitcase,
refrigerator"""
WORDINGS = ("{thing}", "{a} {thing}", "a photo of {a} {thing}")
SETTINGS = ("on a sunny day", "next to a person in the park", "in the middle of a room", "seen up close at night")
POOL, TESTED, HITS, CAPTIONS = 450, 30, 10, 200
# An absent thing stands for all its other hits too. Another photo may well fit a caption.
SHARES = {("thing", False): 2.5, ("caption", False): 0.25}

Captions = dict[str, list[str]]


def listed(things: str) -> list[str]:
    return [" ".join(thing.split()) for thing in things.split(",")]


def phrase(wording: str, thing: str) -> str:
    return wording.format(thing=thing, a="an" if thing[0] in "aeiou" else "a")


def mentions(thing: str, captions: list[str]) -> int:
    return sum(bool(re.search(rf"\b{thing}(e?s)?\b", caption, re.IGNORECASE)) for caption in captions)


def absent(things: str, captions: Captions) -> list[str]:
    every = [caption for its in captions.values() for caption in its]
    return [thing for thing in listed(things) if not mentions(thing, every)]


def read_sample(sample: Path) -> tuple[dict[str, Captions], dict[str, set[str]]]:
    """Each split's captions by photo, and each photo's annotated classes."""
    photos, boxes = (
        {row["image_id"]: row for row in map(json.loads, (sample / name).read_text("utf-8").splitlines())}
        for name in ("images.jsonl", "boxes.jsonl")
    )
    captions: dict[str, Captions] = defaultdict(lambda: defaultdict(list))
    for note in json.loads((sample / "captions.json").read_text("utf-8"))["annotations"]:
        photo = photos[note["image_id"]]
        captions[photo["split"]][photo["file_name"]].append(note["caption"])
    return captions, {photos[key]["file_name"]: set(row["names"]) - {"person"} for key, row in boxes.items()}


def text_cases(
    index: SearchIndex, captions: Captions, classes: dict[str, set[str]], things: list[str], rng: random.Random
) -> Iterator[tuple[str, bool, str, str]]:
    """A kind, whether the pair fits, its text and its photo. Those that do not fit are the best hits that do not."""

    def hits(text: str) -> list[str]:
        return [hit["image"] for hit in index.search(text, top_k=HITS)]

    for key in rng.sample(sorted(captions), CAPTIONS):
        yield "caption", True, (text := rng.choice(captions[key])), key
        unlike = (other for other in hits(text) if classes.get(key) and classes[key].isdisjoint(classes.get(other, ())))
        yield from (("caption", False, text, other) for other in list(unlike)[:1])
    for thing in listed(PRESENT):
        text = phrase(rng.choice(WORDINGS), thing)
        showing = [key for key, its in captions.items() if mentions(thing, its) >= 3]
        yield from (("thing", True, text, key) for key in showing[:3])
    for thing in things:
        for text in (phrase(rng.choice(WORDINGS), thing), f"{phrase(WORDINGS[1], thing)} {rng.choice(SETTINGS)}"):
            yield "thing", False, text, hits(text)[0]


def terms_of(index: SearchIndex, text: str, keys: list[str]) -> np.ndarray:
    return text_terms(text, index.model.text_vector(text), [index.store[key] for key in keys]).double().numpy()


def fit_likeness(index: SearchIndex, captions: Captions, text_weights: np.ndarray) -> list[float]:
    cosines, fits = [], []
    for key in random.Random(0).sample(sorted(captions), CAPTIONS // 3):
        similar = index.search(like=key, top_k=HITS)
        cosines += [[hit["score"], 1] for hit in similar]
        fits += list(terms_of(index, captions[key][0], [hit["image"] for hit in similar]) @ text_weights > 0)
    return LogisticRegression(C=1e6, fit_intercept=False).fit(cosines, fits).coef_[0].round(2).tolist()


def fit(index: SearchIndex, captions: Captions, classes: dict[str, set[str]], things: list[str]) -> object:
    cases = list(text_cases(index, captions, classes, things, random.Random(0)))
    terms, kinds = [terms_of(index, text, [key])[0] for *_, text, key in cases], [case[:2] for case in cases]
    fits, weights = [is_fit for _, is_fit in kinds], [SHARES.get(kind, 1) / kinds.count(kind) for kind in kinds]
    text = LogisticRegression(C=1e9, tol=1e-8, max_iter=1000, fit_intercept=False).fit(terms, fits, weights).coef_[0]
    right = (np.array(terms) @ text > 0) == fits
    return {
        "TEXT_WEIGHTS": text.round(3).tolist(),
        "LIKENESS_WEIGHTS": fit_likeness(index, captions, text),
        "right": {str(kind): 100 * right[[its == kind for its in kinds]].mean() for kind in dict.fromkeys(kinds)},
    }


def test(index: SearchIndex, captions: Captions, things: list[str]) -> object:
    def keeps(text: str, key: str) -> bool:
        return key in [hit["image"] for hit in index.search(text, top_k=HITS, min_match=0.5)]

    queries = [phrase(wording, thing) for thing in things for wording in WORDINGS]
    shown = ((thing, key) for thing in listed(PRESENT) for key, its in captions.items() if mentions(thing, its) >= 3)
    return {
        "absent things": len(things),
        "return nothing": 100 * np.mean([not index.search(text, min_match=0.5) for text in queries]),
        "captions": len(captions),
        "keep their photo": 100 * np.mean([keeps(its[0], key) for key, its in captions.items()]),
        "present things find a photo": 100 * np.mean([bool(index.search(t, min_match=0.5)) for t in dict(shown)]),
    }


def main(sample: Path, store: Path, is_test: bool) -> object:
    (captions, classes), regions = read_sample(sample), RegionStore(store)
    every = captions["train"] | captions["val"]
    with tempfile.TemporaryDirectory() as scratch:

        def indexed(keys: list[str]) -> tuple[SearchIndex, Captions]:
            index = build_index("starter", Path(scratch, keys[0]), regions={key: regions[key] for key in keys})
            return index, {key: every[key] for key in keys}

        if is_test:
            return test(*indexed(sorted(captions["val"])), absent(TEST_ABSENT, captions["val"])[:TESTED])
        keys = sorted(captions["train"].keys() & set(regions))[:POOL]
        return fit(*indexed(keys), classes, absent(ABSENT, every))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sample", type=Path)
    parser.add_argument("store", type=Path)
    parser.add_argument("--test", dest="is_test", action="store_true")
    print(json.dumps(main(**vars(parser.parse_args())), indent=2))
