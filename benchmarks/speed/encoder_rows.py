"""Inference and pre-training, beside the peer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from modeling_uniter import UniterConfig, UniterForImageTextRetrieval, UniterForPreTraining, word_region_alignment
from modeling_uniter.data.sampling import cut_by_tokens
from modeling_uniter.model.packing import PhotoInputs, TextInputs

from .measuring import RATE, Row, peak_bytes, race, ratios, seconds, share_of_limit
from .peer import peer_of
from .workload import MEAN_REGIONS, MIX, Batch, arrival_order, bucketed, dense_flops, draw_sizes, make_batch, uniform

H100_FLOPS = 989e12  # dense bfloat16, of the SXM card
MICRO_BATCH_TOKENS = 10_240  # the paper's


@dataclass
class Setup:
    config: UniterConfig
    device: torch.device
    tokens: int
    rounds: int
    compiled: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def target(self, on_cpu: str, on_gpu: str = "") -> str:
        return on_gpu if self.on_gpu else on_cpu

    def precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.on_gpu)

    def models(self, model_class: Any, training: bool) -> dict[str, Any]:
        models = {"ours": model_class(self.config), "peer": peer_of(model_class, self.config)}
        for model in models.values():
            model.to(self.device).train(training)
        if self.compiled:
            models["ours"].uniter.encoder.compile()
            for layer in models["peer"].uniter.encoder.layer:
                layer.compile(dynamic=True)
        return models

    def race(self, contenders: dict[str, Any], warm_up: bool = True) -> dict[str, list[float]]:
        for turn in range(self.rounds if self.on_gpu or self.compiled else 0):  # kernels are chosen for each shape
            for work in contenders.values():
                work(turn)
        return race(contenders, self.rounds, self.device, warm_up)


class Learner:
    """One update as `UniterTrainer` makes it: clipping, then fused AdamW."""

    def __init__(self, model: Any, setup: Setup, is_halved: bool | None = None) -> None:
        self.model, self.setup, self.is_halved = model, setup, setup.on_gpu if is_halved is None else is_halved
        self.optimizer = torch.optim.AdamW(model.parameters(), 5e-5, (0.9, 0.98), 1e-6, fused=True)
        for objective in MIX:  # every head's optimiser state then exists
            self.step(make_batch(draw_sizes(1), model.config, setup.device, objective))

    def step(self, batch: Batch) -> None:
        with torch.autocast(self.setup.device.type, torch.bfloat16, enabled=self.is_halved):
            loss = self.model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def peak_bytes(self, batch: Batch) -> int:
        moments = (value for state in self.optimizer.state.values() for value in state.values())
        return peak_bytes(partial(self.step, batch), [*self.model.parameters(), *moments], self.setup.device)


def forward_rows(setup: Setup) -> Iterator[Row]:
    models = setup.models(UniterForImageTextRetrieval, training=False)

    def infer(model: Any, batches: list[Batch], turn: int) -> None:
        with torch.inference_mode(), setup.precision():
            model(**batches[turn])

    for name, draw, target, limit in (
        ("batches in arrival order", arrival_order, "2.2×", ""),
        ("both bucketed by length", bucketed, "1.4×", "90%"),
        ("all pairs of one shape, so no padding", uniform, "", ""),
    ):
        sizes = draw(setup.tokens, setup.rounds)
        batches = [make_batch(part, setup.config, setup.device) for part in sizes]
        times = setup.race(
            {key: partial(infer, model, batches) for key, model in models.items()}, draw is arrival_order
        )
        yield Row(f"Forward, {name}", ratios(times["peer"], times["ours"]), "×", setup.target(target))
        if limit:
            flops = [dense_flops(part, setup.config) for part in sizes]
            yield Row("… of the limit", share_of_limit(flops, times), "%", setup.target(limit))
            yield Row("… the peer, of the limit", share_of_limit(flops, times, "peer"), "%")
            yield Row("… pairs a second", ratios(map(len, sizes), times["ours"]), "pairs")
            yield Row("… the best matrix product", [rate / 1e9 for rate in times[RATE]], "GFLOP/s")


def half_of(half: type[TextInputs | PhotoInputs], sizes: np.ndarray, setup: Setup) -> Batch:
    batch = make_batch(sizes, setup.config, setup.device)
    return {name: value for name, value in batch.items() if name in half._fields}


def all_pairs_rows(setup: Setup, photos: int = 2) -> Iterator[Row]:
    """Both get texts sorted by length, against one photo at a time, so the peer has next to no padding."""
    models = setup.models(UniterForImageTextRetrieval, training=False)
    (sizes,) = arrival_order(2 * setup.tokens, 1)
    groups = cut_by_tokens(sizes[:, 0] + MEAN_REGIONS, setup.tokens * 11 // 10)
    texts = [half_of(TextInputs, sizes[group], setup) for group in groups]
    pool = [half_of(PhotoInputs, size[None], setup) for size in draw_sizes(photos * setup.rounds)]

    def ours(turn: int) -> None:
        embedded = [models["ours"].embed_alone(text) for text in texts]
        for photo in map(models["ours"].embed_alone, pool[turn :: setup.rounds]):
            for text in embedded:
                models["ours"].score_texts(text, photo)

    def peer(turn: int) -> None:
        for photo in pool[turn :: setup.rounds]:
            for text in texts:
                count = len(text["input_ids"])
                models["peer"](**text, **{name: value.expand(count, *value.shape[1:]) for name, value in photo.items()})

    with torch.inference_mode(), setup.precision():
        times = setup.race({"ours": ours, "peer": peer}, warm_up=False)
    yield Row("All-pairs retrieval", ratios(times["peer"], times["ours"]), "×", setup.target("1.4×"))


def training_rows(setup: Setup) -> Iterator[Row]:
    learners = {name: Learner(model, setup) for name, model in setup.models(UniterForPreTraining, True).items()}
    sizes = bucketed(setup.tokens, setup.rounds)
    batches = {key: [make_batch(part, setup.config, setup.device, key) for part in sizes] for key in MIX}

    def step(name: str, objective: str, turn: int) -> None:
        learners[name].step(batches[objective][turn])

    contenders = {f"{name} {key}": partial(step, name, key) for key in MIX for name in learners}
    for name in learners:  # memory is slow at its first use
        step(name, "itm", 0)
    times = setup.race(contenders, warm_up=False)
    for name in learners:
        times[name] = np.average([times[f"{name} {key}"] for key in MIX], 0, list(MIX.values())).tolist()
    flops = [3 * dense_flops(part, setup.config) for part in sizes]
    what = "Pre-training step over the objective mix, both bucketed, dropout on"
    yield Row(what, ratios(times["peer"], times["ours"]), "×", setup.target("1.6×", "2×"))
    yield Row("… of the limit", share_of_limit(flops, times), "%", setup.target("70%"))
    yield Row("… the peer, of the limit", share_of_limit(flops, times, "peer"), "%")
    if setup.on_gpu:
        yield Row("… of an H100's peak", ratios([count / H100_FLOPS for count in flops], times["ours"]), "%", "40%")
    yield Row("… seconds", times["ours"], "s")
    transport = [_transport_seconds(batch, setup) for batch in batches["itm"]]
    yield Row("IPOT, of an ITM step", ratios(transport, times["ours itm"]), "%", setup.target("under 2%"))


def _transport_seconds(batch: Batch, setup: Setup) -> float:
    """The cost matrix, the plan and their backward pass."""
    masks = (batch["attention_mask"], batch["region_mask"])
    shapes = [(*mask.shape, setup.config.hidden_size) for mask in masks]
    text, regions = (torch.randn(shape, device=setup.device, requires_grad=True) for shape in shapes)
    return seconds(lambda: word_region_alignment(text, regions, *masks).distance.sum().backward(), setup.device)


def memory_rows(setup: Setup, largest: int = MICRO_BATCH_TOKENS) -> Iterator[Row]:
    """Of an ITM step, which needs every last state and so saves least."""
    learners = [Learner(model, setup) for model in setup.models(UniterForPreTraining, training=True).values()]
    for tokens in sorted({setup.tokens, largest}):
        batch = make_batch(bucketed(tokens, 1)[0], setup.config, setup.device, "itm")
        ours, peer = (learner.peak_bytes(batch) for learner in learners)
        what = f"Peak memory of a step of {tokens:,} tokens: {ours / 1e9:.2f} GB against {peer / 1e9:.2f}"
        yield Row(what, [ours / peer], "%", setup.target("67%"))
