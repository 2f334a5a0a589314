"""What a user of the starter waits for, beside what they would pick instead."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

import modeling_uniter
from modeling_uniter import RegionStore, SearchIndex, build_index
from modeling_uniter.data.photos import open_photos

from . import plain_siglip
from .encoder_rows import Setup
from .measuring import Row, Times, race, ratios
from .synthetic_index import synthetic_index

PHOTOS, ENTRIES = 200, 100_000
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
UNITER, PLAIN = [sys.executable, "-m", "uniter_command"], [sys.executable, plain_siglip.__file__]
QUERIES = (
    *("a man riding a wave on a surfboard", "sunset over the mountains", "a plate of pasta on a wooden table"),
    *("a dog to the left of a bench", "three zebras", "children playing in the snow", "a red bus in a city street"),
    *("birthday party", "an old stone church with a clock tower", "a cat sleeping on a laptop"),
)
QUESTIONS = ("What is in the middle of the picture?", "How many people are there?")


class Waiting:
    """The rows share their photos, and the index of them."""

    def __init__(self, setup: Setup, source: str) -> None:
        self.setup, self._scratch = setup, tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        self.photos, self.index, self.vectors = (self.folder / name for name in ("photos", "index", "vectors.pt"))
        self.photos.mkdir()
        with open_photos(source) as readers:
            for number, read in enumerate(islice(readers.values(), PHOTOS)):
                (self.photos / f"{number:03}.jpg").write_bytes(read())
        modeling_uniter.starter()  # downloads and assembly happen once, and are not timed
        modeling_uniter.load_extractor().load(detect=True)

    def indexing(self) -> Iterator[Row]:
        ours = [*UNITER, "index", "--images", self.photos, "--output-dir", self.index]
        plain = [*PLAIN, "index", self.photos, self.vectors]
        yield from self._processes(f"Indexing {PHOTOS} photos", ours, plain, "at most 1.5×", anew=self.index)

    def searching(self) -> Iterator[Row]:
        if not self.vectors.exists():
            torch.save(torch.stack([regions.features[0].float() for regions in self._store.values()]), self.vectors)
        ours, plain = [*UNITER, "search", self.index, "--text"], [*PLAIN, "search", self.vectors]
        yield from self._processes("One search", [*ours, QUERIES[0]], [*plain, QUERIES[0]], "at most 1×")

    def warm_query(self) -> Iterator[Row]:
        index = SearchIndex(synthetic_index(self._store, ENTRIES, self.folder / "large"))
        plain, vectors = plain_siglip.PlainSiglip(), torch.randn(ENTRIES, index.store.feature_size)
        asked: dict[str, Any] = {"ours": index.search, "peer": lambda text: plain.search(vectors, text)}
        for ask in asked.values():
            ask("a first query")
        texts = [query + "." * turn for turn in range(self.setup.rounds) for query in QUERIES]  # none is remembered
        contenders = {name: lambda turn, ask=ask: ask(texts[turn]) for name, ask in asked.items()}
        times = race(contenders, len(texts), self.setup.device, warm_up=False, with_rate=False)
        what = f"A warm query over {ENTRIES:,} photos, of plain SigLIP 2's time"
        yield Row(what, ratios(times["ours"], times["peer"]), "×", "at most 1.25×")
        yield from _seconds(times)

    def questions(self) -> Iterator[Row]:
        ours, files = pipeline("vqa", model=modeling_uniter.starter("vqa")), sorted(self.photos.iterdir())
        asked: dict[str, Any] = {"ours": lambda file, text: ours(image=str(file), question=text), "peer": _SmolVlm()}
        for ask in asked.values():
            ask(files[-1], "Is it ready?")
        for question, what, target in zip(
            QUESTIONS, ("A question about a new photo", "A further one"), ("6×", "30×"), strict=True
        ):
            contenders = {
                name: lambda turn, ask=ask, text=question: ask(files[turn], text + "?" * turn)
                for name, ask in asked.items()
            }
            times = race(contenders, 2 * self.setup.rounds, self.setup.device, warm_up=False, with_rate=False)
            yield Row(f"{what}, beside SmolVLM-256M", ratios(times["peer"], times["ours"]), "×", target)
            yield from _seconds(times)

    @cached_property
    def _store(self) -> RegionStore:
        return build_index(output_dir=self.index, images=self.photos).store

    def _processes(self, what: str, ours: list, plain: list, target: str, anew: Path | None = None) -> Iterator[Row]:
        peaks = {}

        def run(name: str, command: list) -> None:
            if anew and name == "ours":
                shutil.rmtree(anew, ignore_errors=True)
            with tempfile.TemporaryFile() as log:
                process = subprocess.Popen([sys.executable, "-c", _PEAK, *command], stdout=subprocess.PIPE, stderr=log)
                printed = process.communicate()[0]
                if process.returncode:
                    sys.exit(os.pread(log.fileno(), 1 << 16, 0).decode())
            peaks[name] = int(printed) / 2**20

        contenders = {"ours": lambda _: run("ours", ours), "peer": lambda _: run("peer", plain)}
        times = race(contenders, self.setup.rounds, self.setup.device, warm_up=anew is None, with_rate=False)
        what = f"{what}, as a whole process, of plain SigLIP 2's time"
        yield Row(what, ratios(times["ours"], times["peer"]), "×", target)
        yield from _seconds(times)
        memory = f"… peak memory: {peaks['ours']:.2f} GiB against {peaks['peer']:.2f}"
        yield Row(memory, [peaks["ours"] / peaks["peer"]], "%", "" if anew else "under 100%")


# A child's peak starts from its parent's, so a small process stands between.
_PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def _seconds(times: Times) -> Iterator[Row]:
    yield Row(f"… seconds, against {statistics.median(times['peer']):.3g}", times["ours"], "s")


class _SmolVlm:
    """As its card uses it, so each question reads the photo again."""

    def __init__(self) -> None:
        self.processor = AutoProcessor.from_pretrained(SMOL_VLM, do_image_splitting=False)
        self.model = AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)

    def __call__(self, file: Path, question: str) -> str:
        content = [{"type": "image"}, {"type": "text", "text": f"{question}\nGive a very brief answer."}]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = self.processor(text=text, images=[Image.open(file).convert("RGB")], return_tensors="pt")
        return self.processor.decode(self.model.generate(**inputs, max_new_tokens=4)[0], skip_special_tokens=True)
