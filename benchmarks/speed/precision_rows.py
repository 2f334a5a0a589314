"""Fewer bits, beside our own float32."""

import copy
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import BertTokenizer

import modeling_uniter
from modeling_uniter import UniterForImageTextRetrieval, UniterForPreTraining, UniterProcessor
from modeling_uniter.processing.extractor_base import has_fast_bfloat16

from .encoder_rows import Learner, Setup
from .measuring import Row, ratios
from .workload import MINILM, bucketed, make_batch


def int8_rows(setup: Setup) -> Iterator[Row]:
    from modeling_uniter.inference.opening import open_model

    able = torch.cpu.get_capabilities()
    target = "2.5×" if able.get("avx512_vnni") or able.get("avx_vnni") else "1.5×"
    for name, sizes in (("MiniLM", MINILM), ("base", {})):
        (config := copy.deepcopy(setup.config)).update(sizes)
        model = UniterForImageTextRetrieval(config).eval()
        batches = [make_batch(part, config, model.device) for part in bucketed(setup.tokens, setup.rounds)]

        def infer(network: Any, turn: int, batches: list = batches) -> None:
            with torch.inference_mode():
                network(**batches[turn])

        with tempfile.TemporaryDirectory() as scratch:
            model.save_pretrained(saved := Path(scratch, "model"))
            UniterProcessor(BertTokenizer(_vocabulary(config.vocab_size))).save_pretrained(saved)
            written = modeling_uniter.export_model(saved, Path(scratch, "int8"), int8=True)
            exported, _ = open_model(Path(scratch, "int8"), None)
            times = setup.race({"float32": partial(infer, model), "int8": partial(infer, exported)})
        yield Row(f"The int8 export at {name} size", ratios(times["float32"], times["int8"]), "×", target)
        held = sum(weight.nbytes for weight in model.parameters()) / 1e6
        yield Row(f"… its weights, against {held:.0f} MB", [sum(written["megabytes"].values())], "MB")


def _vocabulary(size: int) -> dict[str, int]:
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return {token: index for index, token in enumerate([*special, *map(str, range(size - len(special)))])}


def bfloat16_rows(setup: Setup) -> Iterator[Row]:
    what = "A training step in bfloat16"
    if not has_fast_bfloat16(str(setup.device)):
        yield Row(f"{what} (the processor lacks it)", [], "×", "1.7×")
        return
    model = UniterForPreTraining(setup.config).to(setup.device).train()
    learners = {is_halved: Learner(copy.deepcopy(model), setup, is_halved) for is_halved in (False, True)}
    batches = [make_batch(part, setup.config, setup.device, "mlm") for part in bucketed(setup.tokens, setup.rounds)]
    times = setup.race({str(key): lambda turn, its=its: its.step(batches[turn]) for key, its in learners.items()})
    yield Row(what, ratios(times["False"], times["True"]), "×", "1.7×")
    full, halved = (learner.peak_bytes(batches[0]) for learner in learners.values())
    yield Row(f"… peak memory: {halved / 1e9:.2f} GB against {full / 1e9:.2f}", [halved / full], "%")
