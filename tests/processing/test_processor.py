import ast
import runpy
import shutil
import sys

import datasets
import numpy as np
import pytest
import torch
from peft import PeftModel
from PIL import Image
from support import ROOT, random_regions, read_lines, tiny_config
from torch.testing import assert_close
from transformers import (
    AutoModelForSequenceClassification,
    AutoProcessor,
    BertTokenizer,
    Trainer,
    TrainingArguments,
    dynamic_module_utils,
)

import modeling_uniter as mu

TEXTS = ["a red circle", "blue", "a white square at the top"]
PHOTOS = [Image.fromarray(pixels) for pixels in np.random.default_rng(0).integers(0, 256, (3, 24, 32, 3), np.uint8)]
BOXES = [[[0, 0, 9, 9]], [[0, 0, 9, 9], [4, 4, 20, 20], [1, 2, 30, 9]], [[2, 2, 8, 8], [3, 3, 9, 9]]]
CHOICES = [["red", "a blue circle"], ["white"], ["red", "green", "blue"]]


@pytest.fixture
def processor(processor):
    return mu.UniterProcessor(processor.tokenizer, mu.load_extractor("pixels", cells=2, patch_size=2))


def test_it_remembers_its_extractor_and_refuses_another(processor, tmp_path):
    processor.save_pretrained(tmp_path)
    loaded = mu.UniterProcessor.from_pretrained(tmp_path)
    inputs = loaded(text=TEXTS[:2], images=PHOTOS[0])
    assert inputs["region_features"].shape == (2, 4, 12) and inputs["attention_mask"].sum(1).tolist() == [5, 3]
    positions = loaded(images=PHOTOS[0], boxes=[[8, 6, 24, 12]])["region_positions"]
    assert positions.tolist() == [[[0.25, 0.25, 0.75, 0.5, 0.5, 0.25, 0.125]]]
    with pytest.raises(ValueError, match=r"'pixels'.*'detr'"):
        loaded(text="a", regions=random_regions(extractor={"name": "detr"}))


def test_photos_come_in_any_collection(processor):
    expected = processor(images=PHOTOS)["region_features"]
    for images in (datasets.Dataset.from_dict({"image": PHOTOS})["image"], iter(PHOTOS), np.stack(PHOTOS)):
        assert_close(processor(images=images)["region_features"], expected)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": False},
        {"padding": False, "truncation": True, "max_length": 4},
        {"padding": True, "truncation": False, "max_length": 4},
        {"padding": "max_length", "truncation": True, "max_length": 6, "return_special_tokens_mask": True},
        {"padding": "longest", "pad_to_multiple_of": 5, "return_offsets_mapping": True},
        {"padding": True, "truncation": True, "max_length": 2, "add_special_tokens": False},
    ],
)
def test_text_is_what_the_tokenizer_gives(processor, options):
    ours = [processor(text=TEXTS, return_tensors=None, **given) for given in (options, {"text_kwargs": options})]
    expected = processor.tokenizer(TEXTS, **options)
    assert ours[0] == ours[1] == {name: [np.array(row).tolist() for row in rows] for name, rows in expected.items()}


def test_a_huge_text_is_cut_before_it_is_tokenised(processor, monkeypatch):
    seen, tokenise = [], type(processor.tokenizer).__call__
    spy = lambda self, texts, **options: seen.extend(texts) or tokenise(self, texts, **options)  # noqa: E731
    monkeypatch.setattr(type(processor.tokenizer), "__call__", spy)
    huge, short = "red circle " * 1_000_000, "red circle " * 9
    for choices in (None, ["blue", huge]):
        assert_close(*(dict(processor(text=text, choices=choices, max_length=9)) for text in (huge, short)))
    assert max(map(len, seen)) == 20_000


def test_mistakes_get_a_message(processor):
    for message, options in {
        "without `truncation`": {"text": "a" * 20_001, "truncation": False},
        "no `image`": {"text": "a", "image": PHOTOS[0]},
        "no `text_pair`": {"text": "a", "text_pair": "b"},
        "no `padding_side=left`": {"text": "a", "padding_side": "left"},
        "must be a string": {"text": ["a", None]},
        "3 texts but 2 photos": {"text": TEXTS, "images": PHOTOS[:2]},
        "each of the 3 texts": {"text": TEXTS, "choices": CHOICES[:2]},
        "needs the column `image`": {"images": {"photo": PHOTOS[0]}},
    }.items():
        with pytest.raises(ValueError, match=message):
            processor(**options)
    with pytest.raises(ValueError, match="class_encode_column"):
        processor.pad([{"input_ids": [1, 2], "label": "cat"}])


HEADS = {
    "classes": (mu.UniterForSequenceClassification, {"boxes": BOXES}, [2, 0, 1]),
    "several classes": (mu.UniterForSequenceClassification, {}, [[1, 0, 1], [0, 0, 1], [0, 1, 0]]),
    "soft scores": (mu.UniterForVisualQuestionAnswering, {}, [[0.3, 0, 1], [0, 0.6, 1], [0, 1, 0]]),
    "choices": (mu.UniterForMultipleChoice, {"choices": CHOICES}, [1, 0, 2]),
    "pairs": (mu.UniterForVisualReasoning, {"images": [PHOTOS[:2], PHOTOS[1:], PHOTOS[::2]]}, [True, False, True]),
    "regions": (mu.UniterForReferringExpression, {"boxes": BOXES}, [0, 2, 1]),
}


@pytest.mark.parametrize("case", HEADS)
def test_mapped_rows_pad_to_the_batch_of_one_call(processor, case, tmp_path):
    head, extra, labels = HEADS[case]
    columns = {"images": PHOTOS, "text": TEXTS} | extra
    expected = dict(processor(**columns))
    dataset, collator = datasets.Dataset.from_dict(columns | {"label": labels}), mu.UniterDataCollator(processor)

    def by_name(rows):
        return processor(**{name: [rows[name]] if isinstance(rows["text"], str) else rows[name] for name in columns})

    for work, batched in ((processor, False), (processor, True), (by_name, True), (by_name, False)):
        rows = dataset.map(work, batched=batched, remove_columns=list(extra), new_fingerprint="same")
        for batch in (collator(list(rows)), dict(processor.pad(rows.with_format("torch")[:]))):
            assert_close(batch.pop("labels").float(), torch.tensor(labels).float())
            assert_close(batch, expected)
    model = head(tiny_config(region_feature_size=12, num_labels=3, type_vocab_size=4))
    arguments = TrainingArguments(tmp_path, max_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True)
    trainer = Trainer(model, arguments, collator, rows)
    assert trainer.train().training_loss > 0
    trainer.save_model()
    assert AutoProcessor.from_pretrained(tmp_path).extractor == processor.extractor


def test_labels_of_tokens_are_padded_with_the_text(processor):
    rows = [
        dict(
            processor(PHOTOS[0], text.split(), is_split_into_words=True), labels=[-100, *range(len(text.split())), -100]
        )
        for text in TEXTS[:2]
    ]
    batch = mu.UniterDataCollator(processor, pad_to_multiple_of=6)(rows)
    assert batch["labels"].tolist() == [[-100, 0, 1, 2, -100, -100], [-100, 0, -100, -100, -100, -100]]
    assert batch["input_ids"].shape == (2, 6) and batch["region_mask"].shape == (2, 4)
    classes = dict(processor(text="blue"), label=[1, 0, 1])
    assert processor.pad([classes], "max_length", 6)["labels"].tolist() == [[1, 0, 1]]


def test_a_missing_or_foreign_tokenizer_is_refused_on_every_route(pretrained, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "model")
    (own := AutoProcessor.from_pretrained(folder)).tokenizer.add_tokens(["[SHOP]"])
    own.save_pretrained(folder)
    words = own.from_pretrained(folder).tokenizer.convert_ids_to_tokens(range(own.tokenizer.vocab_size))
    other = BertTokenizer(vocab={word: index for index, word in enumerate([*words[:5], *words[:4:-1]])})
    larger = mu.UniterProcessor(BertTokenizer(vocab={word: n for n, word in enumerate([*words, *map(str, range(99))])}))
    for message, damage in {
        "tokenizer.json is missing": (folder / "tokenizer.json").unlink,
        "vocabulary differs": lambda: other.save_pretrained(folder),
        "words, and the weights": lambda: larger.save_pretrained(folder),
    }.items():
        damage()
        for route in (AutoProcessor.from_pretrained, mu.load_model):
            with pytest.raises(ValueError, match=message):
                route(folder)


def test_remote_code_does_not_require_the_heic_reader():
    assert "pillow_heif" not in dynamic_module_utils.get_imports(ROOT / "modeling_uniter/processing/photo.py")


CARRIED = {
    None: "",
    "pixels": "",
    "grid": "backbone detector",
    "bottom-up": "bottom_up",
    "detr": "backbone detector",
    "aligned": "aligned detector graphs graph_making",
}


@pytest.mark.parametrize("name", CARRIED)
def test_it_carries_only_its_own_extractor_and_saves_again_from_that_code(processor, name, tmp_path, monkeypatch):
    def code(folder):
        return {path.stem: path.read_bytes() for path in (tmp_path / folder).glob("*.py")}

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.setattr(dynamic_module_utils, "TRANSFORMERS_DYNAMIC_MODULE_NAME", tmp_path.name)
    mu.UniterProcessor(processor.tokenizer, name and {"name": name}).save_pretrained(tmp_path / "first")
    always = "processing_uniter extractor_base model_names photo regions errors"
    assert code("first").keys() == {*always.split(), *CARRIED[name].split()}
    remote = dynamic_module_utils.get_class_from_dynamic_module("processing_uniter.UniterProcessor", tmp_path / "first")
    remote.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert code("second") == code("first")
    assert not name or sys.modules[remote.__module__].extractor_class(name, {}).__module__.startswith(tmp_path.name)


def test_the_stock_trainer_example_learns_from_the_photos(pretrained, scenes, tmp_path, monkeypatch, capsys):
    rows = [row for row in read_lines(scenes.table("vqa")) if row["text"] == "what colour is the circle"]
    columns = {"image": [{"bytes": (scenes.photos / row["image"]).read_bytes(), "path": None} for row in rows]}
    columns |= {"text": [row["text"] for row in rows], "label": [np.ravel(row["answers"])[0] for row in rows]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    dataset.to_parquet(tmp_path / "dataset/data/train-00000-of-00001.parquet")
    script = ROOT / "examples/run_with_stock_trainer.py"
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(sys, "argv", [*map(str, (script, pretrained, tmp_path / "dataset", tmp_path / "adapter"))])
    made = runpy.run_path(str(script))
    assert ast.literal_eval(capsys.readouterr().out.splitlines()[-1])["eval_accuracy"] > 60  # of six colours
    base = AutoModelForSequenceClassification.from_pretrained(pretrained, id2label=made["names"])
    inputs = made["processor"](dataset[0]["image"], "what colour is the circle")
    assert_close(PeftModel.from_pretrained(base, tmp_path / "adapter")(**inputs).logits, made["model"](**inputs).logits)
    assert len(script.read_text("utf-8").splitlines()) < 50
