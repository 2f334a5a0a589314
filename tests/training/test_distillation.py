from itertools import cycle

import numpy as np
import pytest
import torch
from support import read_lines
from transformers import AutoTokenizer

import modeling_uniter as mu
from modeling_uniter.data.sampling import Batch
from modeling_uniter.tasks.registry import TASKS
from modeling_uniter.tasks.task import label_fields, sigmoid_divergence, softmax_divergence
from modeling_uniter.training.trainer import Teacher

BATCH = Batch(np.arange(6), np.arange(6))


def started(scenes, task, start=None, **settings):
    examples = mu.load_examples(task, read_lines(scenes.table(task))[:60], scenes.store)
    model, processor = mu.start_model(examples, start or scenes.bert, **settings)
    return examples, model.eval(), mu.get_collator(task, processor, model.config)


def soft_losses(examples, student, collator, teacher):
    teacher = Teacher(teacher, TASKS[examples.task], collator, "cpu")
    teacher.check(examples, collator.mix(examples))
    for objective in collator.mix(examples):
        inputs = collator.collate(examples, BATCH, objective)
        yield objective, teacher.loss(student(**inputs).logits, inputs, (examples, BATCH, objective), 2.0)


def test_divergences_by_hand():
    even, lopsided = torch.zeros(1, 2), torch.tensor([[3.0, 1.0]]).log()
    divergence = 0.75 * np.log(1.5) + 0.25 * np.log(0.5)
    assert softmax_divergence(even, lopsided, 1) == pytest.approx(divergence)
    assert softmax_divergence(even, 2 * lopsided, 2) == pytest.approx(4 * divergence)
    assert sigmoid_divergence(even, lopsided, 1) == pytest.approx(divergence)  # odds of 3 to 1, and of 1 to 1


@pytest.mark.parametrize("task", TASKS)
def test_the_loss_is_zero_only_for_a_student_that_agrees(scenes, task):
    examples, student, collator = started(scenes, task)
    other = started(scenes, task)[1]
    for weight in other.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    for _, loss in soft_losses(examples, student, collator, (student, collator.processor)):
        assert abs(loss.item()) < 1e-5
    for _, loss in soft_losses(examples, student, collator, (other, collator.processor)):
        assert 1e-5 < loss.item() < 1e3 and loss.requires_grad


@torch.no_grad()
def test_a_teacher_may_number_its_words_and_answers_otherwise(scenes):
    for task in ("vqa", "pretrain"):
        examples, student, collator = started(scenes, task)
        teacher = started(scenes, task)[1]
        teacher.load_state_dict(student.state_dict())
        vocabulary = collator.processor.tokenizer.get_vocab()
        red, blue = vocabulary["red"], vocabulary["blue"]
        table = teacher.get_input_embeddings().weight
        table[[red, blue]] = table[[blue, red]]
        tokenizer = type(AutoTokenizer.from_pretrained(scenes.bert))(vocabulary | {"red": blue, "blue": red})
        if task == "vqa":
            teacher.config.update(label_fields(student.config.labels[::-1]))
            for parameter in teacher.vqa_output[3].parameters():
                parameter.copy_(parameter.flip(0))
        for objective, loss in soft_losses(examples, student, collator, (teacher, mu.UniterProcessor(tokenizer))):
            assert loss is None if objective == "mlm" else abs(loss) < 1e-5


def test_a_student_learns_from_its_teacher_alone(train, pretrained, uniter, scenes, tmp_path):
    colours = cycle(["red", "blue", "green"])
    rows = [row | dict.fromkeys(("text", "answers"), next(colours)) for row in read_lines(scenes.table("vqa"))[::4]]
    useless = [row | {"answers": "red"} if row["split"] == "train" else row for row in rows]
    quick = {
        "batch_size": 16,
        "learning_rate": 1e-3,
        "hidden_dropout_prob": 0,
        "max_steps": 120,
        "head_lr_multiplier": 3,
    }
    quick |= {"train_split": None, "load_best_model_at_end": False, "model": pretrained}
    taught = train("vqa", tmp_path / "teacher", train=rows, **quick)
    learnt = train("vqa", tmp_path / "student", train=useless, **quick, teacher=tmp_path / "teacher", teacher_weight=1)
    assert taught["accuracy"] > 90 and learnt["accuracy"] > 90
    assert "teacher_temperature" in (tmp_path / "student" / "README.md").read_text()

    command = ("train", "entailment", "--train", scenes.table("entailment"), "--regions", scenes.store)
    error = uniter(*command, "--teacher", tmp_path / "teacher", "--output-dir", tmp_path / "other", fails=True)
    assert "was trained for vqa, not entailment" in error
