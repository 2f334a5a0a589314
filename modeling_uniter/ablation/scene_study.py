"""The data and the text model of the study on drawn scenes."""

import json
import shutil
import tempfile
from importlib import resources
from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling, Trainer

from ..data.store_writer import save_regions
from ..inference.demo import save_tiny_bert
from ..processing.extractors import load_extractor
from ..processing.regions import Regions
from ..runtime.files import replacing
from ..sentences.scenes import FORMS, Row, draw_scenes
from ..training.arguments import UniterTrainingArguments

SCENES, TEXT_STEPS = 1000, 300
DETECTOR_LEAD = 3.0  # of the true class's logit, under noise of deviation 1: right about 95 times in 100


def prepare_scene_study(folder: Path) -> Path:
    """The study file, with everything that it names beside it. It is written last, and marks the folder as whole."""
    if (study := folder / "study.yaml").exists():
        return study
    for seed, name in enumerate(("in_domain", "out_of_domain")):
        _store_with_classes(draw_scenes(folder / name, SCENES, seed))
    _train_text_model(folder)
    with replacing(study) as stream:
        stream.write((resources.files(__package__) / "scenes.yaml").read_text("utf-8"))
    return study


def _read(table: Path) -> list[Row]:
    return [json.loads(line) for line in table.read_text("utf-8").splitlines()]


def _store_with_classes(scenes: Path) -> None:
    """MRC needs a detector's class probabilities, so a noisy one that tells the forms apart is simulated."""
    extractor, noise = load_extractor("pixels", cells=2), torch.Generator().manual_seed(0)
    photos: dict[str, Regions] = {path.name: extractor(path) for path in sorted((scenes / "photos").iterdir())}
    classes = {key: torch.zeros(len(regions), dtype=torch.long) for key, regions in photos.items()}
    for shape in _read(scenes / "referring.jsonl"):
        cell = photos[shape["image"]].boxes.tolist().index(shape["box"])
        classes[shape["image"]][cell] = 1 + FORMS.index(shape["text"].split()[-1])
    for key, regions in photos.items():
        logits = DETECTOR_LEAD * torch.eye(1 + len(FORMS))[classes[key]]
        regions.class_probs = (logits + torch.randn(logits.shape, generator=noise)).softmax(1)
    shutil.rmtree(scenes / "store", ignore_errors=True)
    save_regions(photos, scenes / "store")


def _train_text_model(folder: Path) -> None:
    """The stand-in for BERT: masked words on the sentences of other scenes, without their pictures."""
    bert = save_tiny_bert(folder / "in_domain", folder / "text_model")
    tokenizer = AutoTokenizer.from_pretrained(bert)
    tables = (folder / "out_of_domain" / f"{task}.jsonl" for task in ("pretrain", "referring", "vqa", "nlvr2"))
    sentences = [tokenizer(row["text"]) for table in tables for row in _read(table)]
    with tempfile.TemporaryDirectory() as scratch:
        options = {"learning_rate": 2e-3, "per_device_train_batch_size": 64, "save_strategy": "no"}
        args = UniterTrainingArguments(scratch, max_steps=TEXT_STEPS, warmup_steps=0.1, **options)  # type: ignore[arg-type]
        model = AutoModelForMaskedLM.from_pretrained(bert)
        trainer = Trainer(model, args, DataCollatorForLanguageModeling(tokenizer), sentences)
        trainer.train()
        trainer.save_model(str(bert))
