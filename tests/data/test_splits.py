"""Evaluation photos stay out of training."""

import io
import logging
import random
import shutil

import datasets
import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import random_regions, read_lines, write_lines

import modeling_uniter as mu
from modeling_uniter.data.digests import as_thumbnails, copy_groups, have_near_duplicate, traits_of
from modeling_uniter.data.splits import SplitPlan, require_apart
from modeling_uniter.data.tables import ID, IMAGE, Table
from modeling_uniter.sentences.scenes import Scene, Shape, paint
from modeling_uniter.training.run import read_data_sets

REGIONS = {f"{number}{copy}": random_regions(seed=number) for number in range(100) for copy in ("", " copy")}
MARKED = ["Train", "training", "train. ", "val", "Dev", "test", "testA"]


def rows_of(keys, splits=None):
    rows = [{"image": str(key), "text": "x"} for key in keys]
    return rows if splits is None else [row | {"split": split} for row, split in zip(rows, splits, strict=True)]


def parts(train, folder=None, **options):
    plan = SplitPlan.of(train, regions=None if folder else REGIONS, **options)
    sides = plan.divide(read_data_sets("pretrain", plan, None, folder, pixels))
    return [[key for part in side for key in part.values("image")] for side in sides]


def pixels():
    return mu.load_extractor("pixels", cells=2)


def test_a_split_column_is_obeyed_unasked_and_counted(caplog):
    caplog.set_level(logging.INFO, "modeling_uniter")
    rows = rows_of(range(7), MARKED)
    assert parts(rows) == [["0", "1", "2"], ["3", "4"]]
    assert "training on train (3 rows); leaving out validation (2 rows), test (1 rows), testa (1 rows)" in caplog.text
    assert "validating on validation (2 rows)" in caplog.text
    assert parts(rows, train_split="train") == [["0", "1", "2"], []]
    assert parts(rows, train_split="train, val", validation_split="testA") == [list("01234"), ["6"]]
    assert parts(rows, train_split="all") == parts(rows, ignore_splits=True) == [list("0123456"), []]
    kept, aside = parts(rows, validation_fraction=0.3)
    assert sorted(kept + aside) == ["0", "1", "2"] and len(aside) == 1
    assert [len(mu.load_examples("pretrain", rows, split=split)) for split in (None, "all")] == [3, 7]
    assert "using train (3 rows), validation (2 rows)" in caplog.text


def test_a_datasets_splits_and_a_renamed_column_are_obeyed_too():
    named = {name: datasets.Dataset.from_list(rows_of([key])) for key, name in enumerate(["test", "train", "dev"])}
    assert parts(datasets.DatasetDict(named)) == [["1"], ["2"]]
    rows = [row | {"set": split} for row, split in zip(rows_of(range(2)), ["test", "train"], strict=True)]
    assert parts(rows, columns={"split": "set"}) == [["1"], []]


@pytest.mark.parametrize(
    ("splits", "options", "message"),
    [
        (["test"], {}, "has the splits test. .*--train-split"),
        (["0", "1"], {}, "has the splits 0, 1. .*--train-split all"),
        (["train", ""], {}, "row 2: some rows have a `split` and others none"),
        (["train", "test"], {"train_split": "train,tset"}, "no split 'tset'"),
        (["train", "test"], {"validation": rows_of([5, 6], ["train", "test"])}, "--validation-split"),
    ],
)
def test_splits_that_could_leak_are_refused(splits, options, message):
    with pytest.raises(ValueError, match=message):
        parts(rows_of(range(len(splits)), splits), **options)


def test_a_split_without_rows_is_named():
    rows = datasets.Dataset.from_list(rows_of([0]))
    with pytest.raises(mu.UserError, match="no rows of data in the split validation"):
        parts(datasets.DatasetDict(train=rows, validation=rows.select([])))


def test_a_split_marked_only_on_late_rows_is_noticed():
    with pytest.raises(ValueError, match="row 201: some rows have a `split`"):
        parts(rows_of(REGIONS) + rows_of([0], ["test"]))


def test_evaluation_takes_the_held_out_rows():
    def chosen(splits, role="evaluation"):
        return Table(rows_of(range(len(splits)), splits), role=role).chosen_splits()

    assert [chosen(MARKED), chosen(["train", "test"]), chosen(["train"])] == [["validation"], ["test"], ["train"]]
    assert chosen(MARKED, "held out") == ["validation", "test", "testa"]


def test_photos_on_both_sides_are_refused_with_their_count():
    train, validation = rows_of(range(5)), rows_of([9, 4, "3 copy"])
    with pytest.raises(ValueError, match=r"row 2: 2 of the 3 validation photos.*--allow-overlap"):
        parts(train, validation=validation)
    assert parts(train, validation=validation, allow_overlap=True)[1] == ["9", "4", "3 copy"]


def test_a_fraction_follows_the_photos_and_not_their_names_or_order():
    keys = list(REGIONS)
    aside = set(parts(rows_of(keys), validation_fraction=0.2)[1])
    originals = {key for key in aside if key.isdigit()}
    assert len(originals) == 20 and aside == originals | {f"{key} copy" for key in originals}
    random.Random(0).shuffle(keys)
    assert set(parts(rows_of(keys), validation_fraction=0.2)[1]) == aside
    assert set(mu.load_examples("pretrain", rows_of(keys), REGIONS).split_by_photo(0.2)[1].values("image")) == aside


def test_pairs_of_photos_are_split_whatever_their_order():
    rng = random.Random(0)
    rows = [{"images": rng.sample(list(REGIONS), 2), "text": "x", "label": True} for _ in range(90)]
    first, second = (mu.load_examples("nlvr2", order, REGIONS).split_by_photo(0.3) for order in (rows, rows[::-1]))
    assert first[1].values("images") == second[1].values("images")[::-1]
    assert set(first[0].photo_hashes).isdisjoint(first[1].photo_hashes)


def test_a_photo_of_two_corpora_is_set_aside_in_both():
    corpora = [{"table": rows_of(keys)} for keys in (range(60), range(30, 99))]
    kept, aside = map(set, parts(None, corpora=corpora, validation_fraction=0.3))
    assert kept.isdisjoint(aside) and (len(kept), len(aside)) == (69, 30)


def test_each_tables_own_photos_stay_apart_from_their_namesakes(scenes, tmp_path):
    for number, name in enumerate(["train", "val"]):
        (tmp_path / name).mkdir()
        shutil.copy(scenes.photos / f"0000{number}.png", tmp_path / name / "a.png")
        write_lines(tmp_path / name / "t.jsonl", rows_of(["a.png"]))
    found = parts(tmp_path / "train/t.jsonl", tmp_path / "store", validation=tmp_path / "val/t.jsonl")
    assert found == [["a.png"], [(tmp_path / "val/a.png").as_posix()]]


def test_photos_without_a_store_are_compared_too(scenes, tmp_path):
    for name, number in (("a", 0), ("b", 1)):
        shutil.copy(scenes.photos / f"0000{number}.png", tmp_path / f"{name}.png")
    saved_again(tmp_path / "a.png", tmp_path / "copy.jpg", 2)
    with SplitPlan.of(rows_of("a"), rows_of("b")).open_photos("probe", [ID, IMAGE], tmp_path) as (_, held_out, readers):
        assert held_out.values("image") == ["b.png"] and list(readers) == ["a.png", "b.png"]
    leaking = SplitPlan.of(rows_of("a"), rows_of(["copy"]))
    with pytest.raises(ValueError, match="1 of the 1 validation"), leaking.open_photos("probe", [ID, IMAGE], tmp_path):
        pass


def test_a_users_own_trainer_leaks_nothing_either(scenes, tmp_path):
    rows = read_lines(scenes.table("vqa"))
    train, everything = (mu.load_examples("vqa", rows, scenes.store, split=split) for split in (None, "all"))
    assert len(train) == sum(row["split"] == "train" for row in rows) < len(everything) == len(rows)
    model, processor = mu.start_model(train, scenes.bert)
    with pytest.raises(mu.UserError, match="also in the training data"):
        mu.UniterTrainer(model, mu.UniterTrainingArguments(tmp_path), None, train, everything, processor)


def saved_again(source, target, scale, **options):
    with Image.open(source) as image:
        image.resize([round(side * scale) for side in image.size]).save(target, **options)


@pytest.fixture(scope="module")
def copied(scenes, tmp_path_factory):
    """Two stores: of 120 scenes, and of a smaller JPEG, a WebP or a larger PNG of each of the first 30."""
    folder = tmp_path_factory.mktemp("copied")
    for name in ("first", "second"):
        (folder / name).mkdir()
    for number in range(120):
        source = shutil.copy(scenes.photos / f"{number:05}.png", folder / f"first/{number}.png")
        if number < 30:
            ending, scale = [("jpg", 0.6), ("webp", 1), ("png", 3)][number % 3]
            saved_again(source, folder / f"second/{number} copy.{ending}", scale, quality=80)
    return [mu.extract_regions(folder / name, folder / f"{name} store", pixels()) for name in ("first", "second")]


def numbers(examples):
    return {int(key.split(".")[0].split()[0]) for key in examples.values("image")}


@pytest.mark.parametrize("seed", range(3))
def test_photos_that_were_saved_again_or_resized_stay_on_one_side(copied, seed):
    keys = [*copied[0], *copied[1]]
    kept, aside = map(numbers, mu.load_examples("pretrain", rows_of(keys), copied).split_by_photo(0.3, seed))
    assert kept.isdisjoint(aside) and (len(kept), len(aside)) == (84, 36)
    assert numbers(mu.load_examples("pretrain", rows_of(keys[::-1]), copied).split_by_photo(0.3, seed)[1]) == aside


def test_many_such_copies_across_a_split_are_refused_and_a_stray_one_is_not_trained_on(copied, caplog):
    originals, copies = (mu.load_examples("pretrain", rows_of(store), store) for store in copied)
    plan = SplitPlan.of(rows_of("a"), rows_of("b"))
    with pytest.raises(ValueError, match="30 of the 30 validation photos"):
        plan.divide([originals, copies])
    train, validation = (
        mu.load_examples("pretrain", rows_of(keys), copied)
        for keys in (["0 copy.jpg", "1.png"], [key for key in copied[0] if key != "1.png"])
    )
    (kept,), (held_out,) = plan.divide([train, validation])
    assert (kept.values("image"), len(held_out)) == (["1.png"], 119) and "copies of validation photos" in caplog.text
    with pytest.raises(ValueError, match="1 of the 119 validation photos"):
        require_apart([train], [validation])


def test_different_pictures_that_look_much_the_same_are_not_joined():
    rng = random.Random(0)
    shapes = [Shape("blue", "triangle", "top left"), Shape("red", "circle", "top right")]
    drawn = {(image := paint(Scene("", shapes), rng)).tobytes(): image for _ in range(300)}  # a pixel apart
    grain = np.random.default_rng(0).integers(100, 140, (20, 256, 256), np.uint8)
    pictures = [(image, "PNG") for image in drawn.values()] + [(Image.fromarray(one), "JPEG") for one in grain]
    for colour in ("navy", "black", "darkred", "darkgreen", "dimgrey"):  # one product in several colours
        ImageDraw.Draw(image := Image.new("RGB", (120, 160), "white")).ellipse((20, 30, 100, 130), colour)
        pictures.append((image, "JPEG"))
    thumbnails = []
    for image, kind in pictures:
        image.save(file := io.BytesIO(), kind)
        thumbnails.append(traits_of(file.getvalue()).thumbnail)
    found = as_thumbnails(thumbnails)
    assert len(set(copy_groups(len(found), found.__getitem__))) == len(found)
    assert not have_near_duplicate(found[::2], found[1::2]).any()
