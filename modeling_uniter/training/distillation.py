"""A trained model whose outputs a student learns beside the labels."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from ..checkpoints.loading import load_model
from ..data.examples import Examples
from ..data.tables import label_indices, plain_label
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..tasks.collator import Collator
from ..tasks.running import Inputs, forward
from ..tasks.task import Task, label_names
from .stream import Drawn

logger = logging.getLogger(__name__)

INPUT_FIELDS = ("vocab_size", "max_position_embeddings", "region_feature_size", "num_region_classes")
TeacherSource = PathLike | tuple[PreTrainedModel, UniterProcessor]


class Teacher:
    """It reads the student's batches: the same pairs and masks, through its own tokenizer where that differs."""

    def __init__(self, source: TeacherSource, task: Task, student: Collator, device: torch.device) -> None:
        model, processor = load_model(source, task.name) if isinstance(source, str | os.PathLike) else source
        self.model, self.task, self.student = model.to(device).eval(), task, student
        self.name = model.name_or_path or "The teacher"
        self.sources: Sequence[str] = model.start_sources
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

    def check(self, examples: Examples, mix: Mapping[str, float]) -> None:
        self.collator.check_features(examples)
        self.collator.mix(examples, mix)
        if self.reads_alike:
            return
        if any(examples.table[ids].null_count < len(examples) for _, ids in self.collator.segments):
            raise UserError(f"{self.name} has another vocabulary, so the table must give text, not token ids.")
        if any(map(self.student.needs_labels, mix)):
            logger.warning("%s has another vocabulary, so masked words are learnt from the labels alone.", self.name)
        self.student.share_draws(examples, self.collator)

    def loss(
        self, logits: torch.Tensor, inputs: Inputs, drawn: Drawn | None, temperature: float
    ) -> torch.Tensor | None:
        """The student's distance from the teacher on the batch `inputs`, or None if it cannot teach this objective."""
        objective = drawn[2] if drawn else str(inputs.get("objective", self.task.name))
        needs_labels = self.student.needs_labels(objective)
        if not self.reads_alike:
            if drawn is None:
                raise UserError(f"{self.name} has another vocabulary, so it needs the result of `load_examples`.")
            if needs_labels:
                return None
            inputs = self.collator.collate(*drawn)
        given = {name: value for name, value in inputs.items() if name != "labels" or needs_labels}
        with torch.no_grad():
            taught = forward(self.model, given).logits.float()
        taught = taught if self.columns is None else taught[:, self.columns]
        return self.task.soft_loss(logits.float(), taught, temperature, objective, self.student.config)
