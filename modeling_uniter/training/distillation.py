"""A trained model whose outputs a student learns beside the labels."""

import copy
import logging
import os
from dataclasses import replace
from typing import Any

import torch

from ..checkpoints.loading import load_model
from ..data.examples import Examples
from ..data.sampler import Batch
from ..runtime.errors import UserError
from ..tasks.collator import Collator, Inputs
from ..tasks.labels import label_indices, plain_label
from ..tasks.pretraining_collator import MatchingCollator, share_negatives
from ..tasks.running import forward
from ..tasks.task import Task, label_names

logger = logging.getLogger(__name__)

INPUT_FIELDS = ("vocab_size", "max_position_embeddings", "region_feature_size", "num_region_classes")


class Teacher:
    """It reads the student's batches: the same pairs and masks, through its own tokenizer where that differs."""

    def __init__(self, source: Any, task: Task, student: Collator, device: torch.device) -> None:
        """`source` is a checkpoint, or the pair that `load_model` returns."""
        model, processor = load_model(source, task.name) if isinstance(source, str | os.PathLike) else source
        self.model, self.task, self.student = model.to(device).eval(), task, student
        self.name = model.name_or_path or "The teacher"
        if task.name not in model.tasks:
            raise UserError(f"{self.name} is a {model.task} model, and cannot teach {task.name}.")
        if student.config.num_hard_negatives and "num_hard_negatives" in task.settings:
            raise UserError("A teacher needs the student to train on every pair. Give --num-hard-negatives 0.")
        if model.config.problem_type != student.config.problem_type and "problem_type" in task.settings:
            raise UserError(f"{self.name} does {model.config.problem_type}, not {student.config.problem_type}.")
        config = copy.deepcopy(student.config)  # batches keep the student's shape and labels
        config.update({name: getattr(model.config, name) for name in INPUT_FIELDS})
        self.collator = replace(student, processor=processor, config=config)
        self.reads_alike = (
            processor.tokenizer.get_vocab() == student.processor.tokenizer.get_vocab()
            and model.config.vocab_size == student.config.vocab_size
            and model.config.max_position_embeddings >= student.config.max_position_embeddings
        )
        self.columns = self._label_columns() if task.names_its_logits else None

    def _label_columns(self) -> list[int]:
        known, names = label_indices(self.model.config.id2label), label_names(self.student.config)
        if names == label_names(self.model.config):
            return list(range(len(names)))
        if unknown := [name for name in names if plain_label(name) not in known]:
            raise UserError(
                f"{self.name} lacks {len(unknown)} of the student's labels, such as '{unknown[0]}'. "
                f"Train both on the same labels."
            )
        return [known[plain_label(name)] for name in names]

    def check(self, examples: Examples, mix: dict[str, float]) -> None:
        self.collator.check_features(examples)
        self.collator.mix(examples, mix)
        if self.reads_alike:
            return
        if any(examples.table[ids].null_count < len(examples) for _, ids in self.collator.segments):
            raise UserError(f"{self.name} has another vocabulary, so the table must give text, not token ids.")
        if "mlm" in mix:
            logger.warning("%s has another vocabulary, so masked words are learnt from the labels alone.", self.name)
        if isinstance(self.student, MatchingCollator):
            share_negatives(examples, self.student, self.collator)

    def loss(
        self, logits: torch.Tensor, inputs: Inputs, drawn: tuple[Examples, Batch, str], temperature: float
    ) -> torch.Tensor | None:
        """The student's distance from the teacher on the batch `inputs`, or None if it cannot teach this objective."""
        objective = drawn[2]
        if not self.reads_alike and objective == "mlm":
            return None
        if not self.reads_alike:
            inputs = self.collator.collate(*drawn)
        # Only masked words need the labels, which say where they are.
        given = {name: value for name, value in inputs.items() if name != "labels" or objective == "mlm"}
        with torch.no_grad():
            taught = forward(self.model, given).logits.float()
        taught = taught if self.columns is None else taught[:, self.columns]
        return self.task.soft_loss(logits.float(), taught, temperature, objective, self.student.config)
