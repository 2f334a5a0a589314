"""Each of the starter's checkpoints, from the one before it."""

import copy
from dataclasses import replace

import torch
from transformers import set_seed

from modeling_uniter import RegionStore, UniterModel, UniterPreTrainedModel, UniterProcessor
from modeling_uniter.checkpoints.checkpoint import ENCODER, Checkpoint
from modeling_uniter.checkpoints.loading import read_checkpoint
from modeling_uniter.checkpoints.starter import TEXT_MODEL
from modeling_uniter.tasks.registry import get_task
from modeling_uniter.tasks.task import label_fields

from .answering import Answering, answer_list
from .corpus import Corpus
from .matching import Matching
from .naming import learn_names, start_regions
from .referring import Referring

LAYERS = 3
IDENTIFYING = ("name", "backbone", "detector")  # the starter takes any other settings of its extractor


def processor_for(store: RegionStore) -> UniterProcessor:
    if not (store.extractor and store.extractor["name"] == "aligned" and store.class_names):
        raise SystemExit(f"{store.path} was not written by `uniter extract` with the `aligned` extractor. Make one so.")
    settings = {name: store.extractor[name] for name in IDENTIFYING}
    return UniterProcessor(read_checkpoint(TEXT_MODEL).processor.tokenizer, settings, aligned=True)


def named_encoder(store: RegionStore, processor: UniterProcessor, corpus: Corpus, steps: int) -> Checkpoint:
    start = read_checkpoint(TEXT_MODEL)
    sizes = {"region_feature_size": store.feature_size, "num_region_classes": store.num_classes}
    start.config.update(sizes | {"num_hidden_layers": LAYERS, "additions": {"aligned": {"classes": store.class_names}}})
    encoder = start.whole()
    assert isinstance(encoder, UniterModel)
    start_regions(encoder, corpus)
    learn_names(encoder, processor, corpus, steps)
    return replace(
        start, processor=processor, state={ENCODER + name: one for name, one in encoder.state_dict().items()}
    )


def trained(task: str, start: Checkpoint, corpus: Corpus, steps: int, seed: int) -> UniterPreTrainedModel:
    set_seed(seed)
    config = copy.deepcopy(start.config)
    dropout = {"hidden_dropout_prob": 0.1 * (task == "vqa"), "attention_probs_dropout_prob": 0.0}
    config.update({"task": task} | dropout | (label_fields(answer_list(corpus)) if task == "vqa" else {}))
    model = start.build(get_task(task).model_class, config)
    lesson = {"retrieval": Matching, "referring": Referring, "vqa": Answering}[task](model, start.processor, corpus)
    with torch.no_grad():
        lesson.prepare()
    lesson.learn(steps, seed)
    with torch.no_grad():
        lesson.finish()
    model.config.hidden_dropout_prob = model.config.attention_probs_dropout_prob = 0.1
    return model.eval()
