"""The rows that collators take, and what they carry to other processes."""

import pickle

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, read_lines, tiny_config
from torch.testing import assert_close

import modeling_uniter as mu
from modeling_uniter.data.sampling import Batch, mix
from modeling_uniter.tasks import collator as collating
from modeling_uniter.tasks.registry import TASKS


def started(scenes, task, rows, **settings):
    examples = mu.load_examples(task, rows, scenes.store)
    model, processor = mu.start_model(examples, scenes.bert)
    return examples, model, mu.get_collator(task, processor, model.config, **settings)


def seeded(collator, rows):
    torch.manual_seed(0)
    return {name: value for name, value in collator(rows).items() if torch.is_tensor(value)}


@pytest.mark.parametrize("task", TASKS)
def test_a_datasets_rows_give_the_batch_of_load_examples(task, scenes):
    rows = read_lines(scenes.table(task))[::7][:4]
    examples, model, collator = started(scenes, task, rows)
    own = type(collator)(collator.processor, model.config, regions=mu.RegionStore(scenes.store))
    assert_close(seeded(own, list(datasets.Dataset.from_list(rows))), seeded(collator, examples[:]))


def test_pictures_and_class_labels(scenes):
    rows = [{"image": f"{index:05d}.png", "text": "red", "label": ["ok", "flag"][index % 2]} for index in range(4)]
    examples, model, collator = started(scenes, "classification", rows)
    plain = [
        row | {"image": Image.open(scenes.photos / row["image"]), "label": model.config.label2id[row["label"]]}
        for row in rows
    ]
    assert_close(seeded(collator, plain), seeded(collator, examples[:]), atol=1e-3, rtol=1e-3)
    with pytest.raises(mu.UserError, match="remove_unused_columns=False"):
        collator([{"label": 0}])


@pytest.mark.parametrize(
    ("task", "settings"), [("entailment", {}), ("retrieval", {}), ("pretrain", {"objectives": "mlm"})]
)
def test_rows_that_the_processor_made(task, settings, scenes):
    rows = read_lines(scenes.table(task))[::7][:4]
    examples, _, collator = started(scenes, task, rows, **settings)
    expected, store = seeded(collator, examples[:]), mu.RegionStore(scenes.store)
    encoded = collator.processor(text=[row["text"] for row in rows], regions=[store[row["image"]] for row in rows])
    mapped = datasets.Dataset.from_dict({name: values.tolist() for name, values in encoded.items()})
    batch = seeded(
        collator, list(mapped.add_column("labels", expected["labels"].tolist()) if task == "entailment" else mapped)
    )
    for name in ("input_ids", "region_features", "region_positions", "labels"):
        assert_close(batch[name], expected[name])


@pytest.mark.parametrize(("task", "objective"), [("pretrain", "itm"), ("retrieval", "retrieval")])
def test_a_spawned_worker_keeps_the_hard_negatives(task, objective, scenes):
    examples, model, collator = started(scenes, task, read_lines(scenes.table(task))[:60], hard_negative_rate=1)
    batch = Batch(np.arange(16), mix(0, np.arange(16)))
    uniform = collator.collate(examples, batch, objective)["region_features"]
    collator.begin_training(model, examples)
    hard = collator.collate(examples, batch, objective)["region_features"]
    its_collator, its_examples = pickle.loads(pickle.dumps((collator, examples)))
    assert torch.equal(its_collator.collate(its_examples, batch, objective)["region_features"], hard)
    assert not torch.equal(hard, uniform)


@pytest.mark.parametrize("task", ["pretrain", "retrieval", "vqa", "referring", "classification"])
def test_training_text_that_the_vocabulary_cannot_spell(task, scenes):
    rows = read_lines(scenes.table(task))[:8]
    examples, _, collator = started(scenes, task, [row | {"text": "красный круг"} for row in rows])
    with pytest.raises(mu.UserError, match=r"row 1 and on: .* 100% of its tokens are \[UNK\]"):
        collator.check_training(examples, collator.mix(examples))
    examples = mu.load_examples(task, [row | {"text": row["text"] + " круг"} for row in rows], scenes.store)
    collator.check_training(examples, collator.mix(examples))


def test_boxes_alone_are_built_once_with_their_errors_whatever_a_subclass_adds(processor, monkeypatch):
    class WithCounts(mu.Collator):
        def inputs(self, examples, indices):
            inputs = super().inputs(examples, indices)
            return inputs | {"counts": inputs["region_mask"].sum(1)}

    seeds, as_detected = [], collating.as_detected
    monkeypatch.setattr(collating, "as_detected", lambda *given: seeds.append(given[3]) or as_detected(*given))
    store = ROOT / "tests/formats/v3/without-photos"
    examples = mu.load_examples("entailment", [{"image": "1", "text": "red", "label": 1}] * 8, store)
    additions = {"aligned": {"classes": ["N/A", "cat", "dog"]}, "grounding": {"words": 5, "tokens": 10}}
    collator, batch = WithCounts(processor, tiny_config(additions=additions)), Batch(np.arange(8), np.arange(8))
    inputs = collator.collate(examples, batch, "entailment")
    assert seeds == list(range(8)) and torch.equal(inputs["counts"], inputs["region_mask"].sum(1))
    assert inputs["counts"].max() > 1 and collator.inputs(examples, batch.indices)["counts"].tolist() == [1] * 8
