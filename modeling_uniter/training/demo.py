"""The whole job in miniature: draw scenes, extract them, pre-train, and score retrieval on held-out ones."""

import logging
import re
from pathlib import Path

import torch
from transformers import BertConfig, BertForMaskedLM, BertTokenizer

from ..checkpoints.hub_files import CONFIG
from ..data.extraction import extract_regions
from ..inference.evaluating import evaluate_model
from ..processing.extractor_base import load_extractor
from ..runtime.errors import UserError
from ..runtime.files import OwnedFolder, PathLike
from ..sentences.scenes import VALIDATION_SHARE, draw_scenes
from ..tasks.recall import RANKS
from .run import train_model
from .run_folder import checkpoint_folder, holds_weights, require_room

logger = logging.getLogger(__name__)

SCENES, STEPS = 1000, 1500
RECIPE = {"batch_size": 64, "learning_rate": 2e-3, "hidden_dropout_prob": 0.0, "save_strategy": "no"}


def save_tiny_bert(tables: Path, output_dir: Path, layers: int = 2) -> Path:
    """An untrained BERT whose vocabulary is the words of the tables in a folder."""
    words = {word for table in tables.glob("*.jsonl") for word in re.findall("[a-z]+", table.read_text("utf-8"))}
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)]
    sizes = {"hidden_size": 64, "num_hidden_layers": layers, "num_attention_heads": 4, "intermediate_size": 128}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(vocabulary), max_position_embeddings=64, initializer_range=0.08, **sizes)
    with (folder := OwnedFolder(output_dir, "demo")).draft() as draft:
        BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)}).save_pretrained(draft)
        BertForMaskedLM(config).save_pretrained(draft)
        folder.install(draft, last=CONFIG)
    return output_dir


def run_demo(output_dir: PathLike, steps: int = STEPS) -> dict[str, object]:
    """Leaves `scenes/`, `regions/`, `tiny-bert/` and `model/` in `output_dir`."""
    folder = Path(output_dir)
    model = checkpoint_folder(folder / "model")
    if holds_weights(model) and not (folder / "tiny-bert").is_dir():
        raise UserError(f"{model.path} holds a model that no demo trained. Choose another --output-dir.")
    require_room(model, overwrite=True)
    logger.info("Drawing %d scenes in %s.", SCENES, folder)
    scenes = draw_scenes(folder / "scenes", SCENES)
    store = extract_regions(scenes / "photos", folder / "regions", load_extractor("pixels", cells=2))
    captions = scenes / "pretrain.jsonl"
    trained = train_model(
        "pretrain",
        captions,
        train_split="train",
        validation_split="validation",
        regions=store,
        model=save_tiny_bert(scenes, folder / "tiny-bert"),
        output_dir=model.path,
        recipe=RECIPE,
        max_steps=steps,
        logging_steps=0.2,
        load_best_model_at_end=False,  # the scenes that score it must not pick it
        overwrite=True,
    )
    recall = evaluate_model(model.path, captions, split="validation", regions=store, task="retrieval")
    pool = round(SCENES * VALIDATION_SHARE)
    figures = {
        f"{side}_r{rank}": {"model": round(recall[f"{side}_r{rank}"], 1), "chance": 100 * rank / pool}
        for side in ("image", "text")
        for rank in RANKS
    }
    for name, pair in figures.items():
        logger.info("%-10s %5.1f   chance %.1f", name, pair["model"], pair["chance"])
    return {"model": str(model.path), "held_out_scenes": pool, "itm_accuracy": trained["itm_accuracy"]} | figures
