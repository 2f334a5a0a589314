"""VQA accuracy against throughput: a teacher, its student, that model trained alone, and cheaper ways to run them."""

import argparse
import statistics
import tempfile
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

import modeling_uniter as mu
from modeling_uniter.data.sampling import cut_by_tokens
from modeling_uniter.data.store import CappedSource
from modeling_uniter.inference.opening import open_model

from .measuring import race, ratios
from .peer import peer_of

TIMED_QUESTIONS, BATCH_TOKENS, ROUNDS = 256, 1450, 3
CPU = torch.device("cpu")


class Point(NamedTuple):
    model: tuple[Any, Any]
    max_regions: int | None = None
    bf16: bool = False


def timed_pass(point: Point, examples: Any) -> Any:
    """Batches are collated beforehand, and bucketed by length for every model."""
    model, processor = point.model
    if point.max_regions:
        examples = examples.with_regions(CappedSource(examples.regions, point.max_regions))
    collator = mu.get_collator("vqa", processor, model.config)
    lengths = collator.lengths(examples, np.arange(min(len(examples), TIMED_QUESTIONS)))
    batches = [collator.inputs(examples, rows) for rows in cut_by_tokens(lengths, BATCH_TOKENS)]

    def run(turn: int) -> None:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=point.bf16):
            for batch in batches:
                model(**batch)

    return run


def plot(results: dict[str, tuple[float, float]], path: str) -> None:
    figure = Figure((7.5, 4), layout="constrained")
    panel = figure.add_subplot(xscale="log", xlabel="throughput, as a multiple of base-size VisualBERT's")
    for (name, (speed, accuracy)), marker in zip(results.items(), "osD^v<>PX*", strict=False):
        panel.plot(speed, accuracy, marker, label=name, markersize=8)
    panel.axvline(10, color="grey", linestyle=":")
    panel.axhline(43, color="grey", linestyle=":", label="targets")
    panel.set_xticks([1, 2, 5, 10, 20], ["1×", "2×", "5×", "10×", "20×"])
    panel.set_ylabel("VQA accuracy (%)")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.tradeoff", description=__doc__)
    for name in ("teacher", "student", "alone", "table", "store"):
        parser.add_argument(name)
    parser.add_argument("--split", default="val")
    parser.add_argument("--plot", default="tradeoff.png")
    options = parser.parse_args()
    examples = mu.load_examples("vqa", options.table, options.store, split=options.split)
    teacher, student, alone = map(mu.load_model, (options.teacher, options.student, options.alone))
    with tempfile.TemporaryDirectory() as scratch:
        mu.export_model(options.student, scratch, int8=True)
        int8 = open_model(scratch, None)
    points = {"teacher": Point(teacher), "trained alone": Point(alone), "student": Point(student)}
    points |= {f"student, {count} regions": Point(student, count) for count in (6, 3)}
    points |= {"student, whole photo only": Point(student, 1), "student, int8": Point(int8)}
    if torch.cpu._is_avx512_bf16_supported():
        points["student, bf16"] = Point(student, bf16=True)

    # Entailment's head is VQA's, and calls the encoder in one piece.
    plain = mu.UniterConfig(**(teacher[0].config.to_dict() | {"task": None}))
    peer = Point((peer_of(mu.UniterForVisualEntailment, plain).eval(), teacher[1]))
    passes = {name: timed_pass(point, examples) for name, point in (points | {"peer": peer}).items()}
    times = race(passes, ROUNDS, CPU, warm_up=False)

    score = partial(mu.evaluate_model, data=options.table, regions=options.store, split=options.split)
    results = {}
    print("| | Accuracy | Throughput | Range |\n|---|---|---|---|")
    for name, point in points.items():
        speeds = ratios(times["peer"], times[name])
        accuracy = score(point.model, max_regions=point.max_regions, bf16=point.bf16)["accuracy"]
        results[name] = (statistics.median(speeds), accuracy)
        print(
            f"| {name} | {accuracy:.1f} | {results[name][0]:.1f}× | {min(speeds):.1f}–{max(speeds):.1f} |", flush=True
        )
    print(f"\nThe peer answers {TIMED_QUESTIONS / statistics.median(times['peer']):.0f} questions a second.")
    plot(results, options.plot)


if __name__ == "__main__":
    main()
