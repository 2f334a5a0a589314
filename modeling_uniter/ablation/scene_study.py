"""The data and the text model of the study on drawn scenes."""

import tempfile
from importlib import resources
from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling, Trainer

from ..data.store_writer import save_regions
from ..data.table_files import json_lines
from ..processing.extractors import load_extractor
from ..processing.regions import Regions
from ..runtime.outputs import OwnedFolder
from ..sentences.scenes import FORMS, draw_scenes
from ..training.arguments import UniterTrainingArguments
from ..training.demo import save_tiny_bert

STUDY = "study.yaml"
SCENES, TEXT_STEPS = 1000, 300
DETECTOR_LEAD = 3.0  # of the true class's logit, under noise of deviation 1: right about 95 times in 100


def prepare_scene_study(folder: OwnedFolder) -> Path:
    """The study file, with everything that it names beside it. It comes last, and marks the folder as whole."""
    if not (folder.path / STUDY).exists():
        with folder.draft() as draft:
            for seed, name in enumerate(("in_domain", "out_of_domain")):
                _store_with_classes(draw_scenes(draft / name, SCENES, seed))
            _train_text_model(draft)
            (draft / STUDY).write_bytes((resources.files(__package__) / "scenes.yaml").read_bytes())
            folder.install(draft, last=STUDY, stale=folder.recorded_files())
    return folder.path / STUDY


def _store_with_classes(scenes: Path) -> None:
    """MRC needs a detector's class probabilities, so a noisy one that tells the forms apart is simulated."""
    extractor, noise = load_extractor("pixels", cells=2), torch.Generator().manual_seed(0)
    photos: dict[str, Regions] = {path.name: extractor(path) for path in sorted((scenes / "photos").iterdir())}
    classes = {key: torch.zeros(len(regions), dtype=torch.long) for key, regions in photos.items()}
    for _, shape in json_lines(scenes / "referring.jsonl"):
        cell = photos[shape["image"]].boxes.tolist().index(shape["box"])
        classes[shape["image"]][cell] = 1 + FORMS.index(shape["text"].split()[-1])
    for key, regions in photos.items():
        logits = DETECTOR_LEAD * torch.eye(1 + len(FORMS))[classes[key]]
        regions.class_probs = (logits + torch.randn(logits.shape, generator=noise)).softmax(1)
    save_regions(photos, scenes / "store")


def _train_text_model(folder: Path) -> None:
    """The stand-in for BERT: masked words on the sentences of other scenes, without their pictures."""
    bert = save_tiny_bert(folder / "in_domain", folder / "text_model")
    tokenizer = AutoTokenizer.from_pretrained(bert)
    tables = (folder / "out_of_domain" / f"{task}.jsonl" for task in ("pretrain", "referring", "vqa", "nlvr2"))
    sentences = [tokenizer(row["text"]) for table in tables for _, row in json_lines(table)]
    with tempfile.TemporaryDirectory() as scratch:
        options = {"learning_rate": 2e-3, "per_device_train_batch_size": 64, "save_strategy": "no"}
        args = UniterTrainingArguments(scratch, max_steps=TEXT_STEPS, warmup_steps=0.1, **options)  # type: ignore[arg-type]
        model = AutoModelForMaskedLM.from_pretrained(bert)
        trainer = Trainer(model, args, DataCollatorForLanguageModeling(tokenizer), sentences)
        trainer.train()
        trainer.save_model(str(bert))
