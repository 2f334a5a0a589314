"""UNITER beside its peers and the machine's limit, as a Markdown table. docs/speed.md has the method."""

import argparse
import importlib.util
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
import transformers

from modeling_uniter import UniterConfig
from modeling_uniter.runtime.processes import hardware

from .encoder_rows import MICRO_BATCH_TOKENS, Setup, all_pairs_rows, forward_rows, memory_rows, training_rows
from .extraction_rows import bottom_up_rows, detr_rows
from .loading_rows import loading_rows
from .measuring import Row
from .precision_rows import bfloat16_rows, int8_rows

CPU_TOKENS = 1450  # 32 pairs
WAITING = ("indexing", "searching", "warm-query", "recall", "update", "questions", "epoch")
WITH_STORES = (*WAITING, "int8", "loading", "detr", "bottom-up")


def main() -> None:
    @cache
    def waiting() -> Any:
        from .waiting_rows import Waiting  # the encoder's rows need only torch and transformers

        return Waiting(setup, options)

    def with_photos(name: str) -> Iterable[Row]:
        return getattr(waiting(), name.replace("-", "_"))() if options.photos else [Row(f"{name} (needs --photos)", [])]

    parts: dict[str, Callable[[Setup], Iterable[Row]]] = {
        **{name: lambda _, name=name: with_photos(name) for name in WAITING},
        "int8": int8_rows,
        "bfloat16": bfloat16_rows,
        "forward": forward_rows,
        "all-pairs": all_pairs_rows,
        "training": training_rows,
        "memory": memory_rows,
        "loading": loading_rows,
        "detr": lambda setup: detr_rows(setup, options.photos),
        "bottom-up": bottom_up_rows,
    }
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--photos", help="a folder or archive, for the rows that download models")
    parser.add_argument("--store", help="the regions that the large index varies; default: those of --photos")
    parser.add_argument("--work-dir", help="keep the large index here for later runs, at 30 kB an entry")
    parser.add_argument("--earlier", metavar="CHECKOUT", help="of release 0.2.0, the peer of the second epoch")
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of photos, entries and questions")
    parser.add_argument("--rounds", type=int, default=3, help="each on another batch")
    parser.add_argument("--tokens", type=int, help=f"in a batch: {CPU_TOKENS} on a CPU, {MICRO_BATCH_TOKENS} on a GPU")
    parser.add_argument("--compile", action="store_true", help="compile the layers of both models")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    if options.rounds < 1 or (options.tokens is not None and options.tokens < 1):
        parser.error("--rounds and --tokens must be at least 1")

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    tokens = options.tokens or (MICRO_BATCH_TOKENS if options.device == "cuda" else CPU_TOKENS)
    config = UniterConfig(idle_gradients=False)  # as under `UniterTrainer`
    setup = Setup(config, torch.device(options.device), tokens, options.rounds, options.compile)
    machine = "{processor} {instruction_sets}, {threads} threads".format(**hardware(setup.device))
    machine = f"{torch.cuda.get_device_name()}, bfloat16" if setup.on_gpu else f"{machine}, float32"
    print(f"{machine}; torch {torch.__version__}; transformers {transformers.__version__}; {tokens:,} tokens a batch\n")
    print(f"| | Median of {options.rounds} | Range | Target |\n|---|---|---|---|")
    for name in options.only:
        can_run = name not in WITH_STORES or importlib.util.find_spec("pyarrow")
        for row in parts[name](setup) if can_run else [Row(f"{name} (needs pyarrow)", [])]:
            print(row, flush=True)


if __name__ == "__main__":
    main()
