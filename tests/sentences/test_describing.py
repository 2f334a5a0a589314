import random
import re
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CLASS_NAMES, detected_regions, detected_store, read_lines, tiny_config
from transformers import BertTokenizer

import modeling_uniter as mu
from benchmarks.starter.matching import UNSEEN_UPRIGHT
from benchmarks.starter.searching import UNSEEN
from modeling_uniter.data.sampling import Batch
from modeling_uniter.sentences.describing import TABLES
from modeling_uniter.sentences.layout import Layout, Thing, layout_of, plain_names
from modeling_uniter.sentences.readings import Lexicon, Readings
from modeling_uniter.sentences.statements import KINDS, Claim, Phrases, Questions, Statements, holds
from modeling_uniter.sentences.wording import NUMBERS, Noun, Wording
from modeling_uniter.tasks.objective import mirrored

NAMES = plain_names(CLASS_NAMES)
ZEBRAS = [Thing("zebra", (left, 0.4, left + 0.12, 0.9), place) for place, left in enumerate((0.02, 0.16, 0.3))]
HERD = Layout((*ZEBRAS, Thing("kite", (0.8, 0.5, 0.95, 0.8), 3)), ("zebra", "kite", "bus"))
seeds = st.integers(0, 10**6)


def said(speaker, kind, layout=HERD, count=300):
    wording = Wording(random.Random(0))
    return [found for _ in range(count) if (found := speaker(layout, wording).attempt(kind))]


def test_statements_are_true_and_their_foils_false():
    plain = re.compile(r"\b(zebra|kite) (?:is )?(?:to|on) the (left|right) of (?:a |the )?(?:zebra|kite)\b(?!')")
    found = [[plain.search(text) for text in texts] for texts in said(Statements, "place", count=1500)]
    truths = {("zebra", "left"), ("kite", "right")}
    assert {true.groups() for true, _ in found if true} == truths
    assert truths.isdisjoint(false.groups() for _, false in found if false)
    exact = [texts for texts in said(Statements, "number") if re.fullmatch(r"(\w+) zebras", texts[0])]
    assert {true.split()[0] for true, _ in exact} & {"two", "three", "four", "2", "3", "4"} == {"three", "3"}


@pytest.mark.parametrize(
    ("claims", "truth"),
    [
        ((Claim("zebra", 3, 3), Claim("bus", 0, 0)), True),
        ((Claim("zebra", 1, 2),), False),
        ((Claim("zebra", spot="left"),), True),
        ((Claim("kite", relation="left"), Claim("zebra")), False),
        ((Claim("zebra", relation="more"), Claim("kite")), True),
        ((Claim("bus", relation="or"), Claim("kite", 0)), True),
        ((Claim("kite", 0, 0, "left"),), True),
        ((Claim("zebra"), Claim("lamp", 0, 0)), None),
    ],
)
def test_claims_hold_of_a_layout_or_are_left_open(claims, truth):
    assert holds(claims, HERD) is truth


@given(seeds)
def test_a_reading_marks_whole_nouns_of_its_text(seed):
    captions = ["A zebra grazing near a fence.", "Two kites above the fence", "a bus by a fence"] * 3
    readings = Readings(Lexicon(HERD.classes, captions), captions, random.Random(seed))
    for row in (readings.rule_made() for _ in range(20)):
        for thing in row["claims"]["things"]:
            noun = row["text"][thing["start"] : thing["end"]]
            assert noun == noun.strip() != "" and not re.search(r"[][{}|\0]", row["text"])
            assert thing["names"] == ("zebra",) or noun.lower() not in ("zebra", "zebras")


def test_nouns_are_known_without_a_caption_and_glasses_are_no_cups():
    text, lexicon = "a corgi with glasses, wine glasses and two guinea pigs", Lexicon(("dog", "cup", "wine glass"))
    found = [(one.name, one.classes) for one in lexicon.mentions(text)]
    assert found == [("corgi", ("dog",)), ("glasses", ()), ("wine glass", ("wine glass",)), ("guinea pig", ())]


def test_phrases_and_answers_follow_the_layout_and_its_mirror_image():
    for layout, leftmost in ((HERD, 0), (HERD.mirrored(), 2)):
        phrases = said(Phrases, "place", layout)
        assert {thing.region for text, thing in phrases if text in ("left zebra", "zebra on the left")} == {leftmost}
    counts = {answer for text, answer in said(Questions, "number") if "many zebras" in text}
    assert counts == {"3"}


def test_a_doubtful_box_keeps_its_class_from_being_counted_or_called_absent():
    regions = detected_regions(4)
    regions.class_probs[1] *= 0.6
    name, layout = NAMES[regions.class_probs[1].argmax()], layout_of(regions, NAMES)
    assert name not in layout.groups and name not in layout.absent and "n/a" not in layout.classes


@given(seeds, st.sampled_from(KINDS))
def test_every_wording_is_whole_and_differs_from_its_foil(seed, kind):
    layout, wording = layout_of(detected_regions(seed), NAMES), Wording(random.Random(seed))
    for speaker in (Statements, Phrases, Questions) * 20:
        if found := speaker(layout, wording).attempt(kind):
            assert found[0] != found[1] and not re.search(r"[][{}|\0]|  |^ | $", found[0])


def test_a_class_name_stays_text():
    layout = Layout(tuple(Thing("{a} [x|y]", thing.box) for thing in ZEBRAS), ("{a} [x|y]",))
    assert all("{a} [x|y]" in text.lower() for text, _ in said(Statements, "number", layout))


def test_plurals():
    words = ("bus", "puppy", "toy", "couch", "knife/knives")
    assert [Noun.parse(word).many for word in words] == ["buses", "puppies", "toys", "couches", "knives"]


def test_the_benchmarks_unseen_wordings_are_not_the_rules_own():
    def bare(text):
        slots = re.sub(rf"{{\w+}}|\b(left|right|above|below|\d+|{'|'.join(NUMBERS)})\b", "_", text.lower())
        return tuple(word for word in re.findall("[a-z']+|_", slots) if word not in ("a", "an", "the"))

    def without_nouns(row):
        text = row["text"]
        for thing in sorted(row["claims"]["things"], key=lambda thing: -thing["start"]):
            text = f"{text[: thing['start']]}_{text[thing['end'] :]}"
        return text

    reader = Readings(Lexicon(HERD.classes, []), [], random.Random(0))
    made = {bare(without_nouns(reader.rule_made())) for _ in range(5000)}
    assert bare("{a} to the {side} of {b}") in made
    assert made.isdisjoint(map(bare, chain(UNSEEN_UPRIGHT, *UNSEEN.values())))


@given(seeds)
def test_a_changed_layout_is_that_of_the_changed_regions(seed):
    regions = detected_regions(seed)
    layout = layout_of(regions, NAMES)
    names = layout.other_names(random.Random(seed))
    changed = mirrored(regions, {NAMES.index(old): NAMES.index(new) for old, new in names.items()})
    for found, wanted in zip(layout_of(changed, NAMES).things, layout.mirrored().renamed(names).things, strict=True):
        assert found.name == wanted.name and found.box == pytest.approx(wanted.box, abs=1e-5)


def test_the_tables_are_their_tasks_and_repeat(uniter, tmp_path):
    store = detected_store(tmp_path / "store")
    counts = uniter("describe", "--regions", store.path, "--output-dir", tmp_path / "a")["rows"]
    mu.describe_regions(store.path, tmp_path / "b")
    for task in TABLES:
        rows = read_lines(tmp_path / "a" / f"{task}.jsonl")
        assert rows == read_lines(tmp_path / "b" / f"{task}.jsonl") and {row["kind"] for row in rows} <= set(KINDS)
        assert len(mu.load_examples(task, tmp_path / "a" / f"{task}.jsonl", store)) == counts[task] > len(store)


def test_regions_without_classes_are_refused(uniter, scenes, tmp_path):
    assert "no detector's classes" in uniter(
        "describe", "--regions", scenes.store, "--output-dir", tmp_path, fails=True
    )


def test_matching_takes_a_rows_foil_and_its_twin(tmp_path):
    store, words = detected_store(tmp_path, 2), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "d", "e"]
    rows = [{"image": "0.jpg", "text": "a", "foil": "b", "twin": {"text": "c", "foil": "d", "renamed": []}}]
    examples = mu.load_examples("pretrain", [*rows, {"image": "1.jpg", "text": "e"}], store)
    processor = mu.UniterProcessor(BertTokenizer(vocab={word: index for index, word in enumerate(words)}))
    batch = Batch(np.arange(200) % 2, np.arange(200))
    inputs = mu.get_collator("pretrain", processor, tiny_config()).collate(examples, batch, "itm")
    lefts = {round(float(store[key].positions[1, 0]), 3): key for key in store}
    shown = zip(inputs["input_ids"][:, 1], inputs["labels"], inputs["region_positions"][:, 1, 0], strict=True)
    found = {(words[word], int(label), lefts.get(round(float(left), 3), "mirrored")) for word, label, left in shown}
    own = {("a", 1, "0.jpg"), ("b", 0, "0.jpg"), ("c", 1, "mirrored"), ("d", 0, "mirrored")}
    assert found == own | {("e", 1, "1.jpg"), ("e", 0, "0.jpg")}
