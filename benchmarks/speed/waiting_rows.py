"""What a user of the starter waits for, beside what they would pick instead."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

from modeling_uniter import RegionStore, SearchIndex, build_index, starter
from modeling_uniter.data.photos import open_photos
from modeling_uniter.runtime.files import file_digest

from . import plain_siglip
from .encoder_rows import Setup
from .measuring import Row, Times, race, ratios
from .synthetic_index import synthetic_index

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
UNITER, PLAIN = [sys.executable, "-m", "uniter_command"], [sys.executable, plain_siglip.__file__]
LARGE_SIZE, LARGE_PHOTOS = (4000, 3000), 10
QUERIES = {
    "things": "a dog; a toaster; an umbrella and a bench; a cat and a laptop; a horse; a bicycle or a motorcycle",
    "other things": "a lighthouse; a woman; a puppy; a tree and a car; a boy and a kite; a fireplace",
    "captions": "a man riding a wave on a surfboard; a plate of pasta on a wooden table; children playing in the snow; "
    "a red bus in a city street; an old stone church with a clock tower; a woman in a blue dress holding an umbrella; "
    "sunset over the mountains; a group of people sitting around a table eating dinner",
    "number": "four people; three zebras; exactly two dogs; at least five cars; one person and two horses; "
    "two women; three children; more chairs than people",
    "place": "a person on the right; a dog to the left of a person; a clock at the top; a car right of a bus; "
    "a woman on the left; a man to the right of a woman; a tree on the left; a bottle in the middle",
    "absence": "a street with no people; a kitchen with no people; a bicycle and no person; a person without a tie; "
    "a beach with no umbrellas; a man and no woman; a table with no chairs; no people",
}
TEXTS = {kind: texts.split("; ") for kind, texts in QUERIES.items()}
QUESTIONS = ("What is in the middle of the picture?", "How many people are there?")
VNNI_AND_AVX2 = "at most {}× with VNNI, 1× with AVX2"


class Waiting:
    """The rows share their photos, and the index of them. `options` are those of the command line."""

    def __init__(self, setup: Setup, options: Namespace) -> None:
        self.setup, self.options, self._scratch = setup, options, tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        self.photos, self.index, self.vectors = (self.folder / name for name in ("photos", "index", "vectors.pt"))
        self.photos.mkdir()
        with open_photos(options.photos) as readers:
            for number, read in enumerate(islice(readers.values(), self._scaled(200))):
                (self.photos / f"{number:03}.jpg").write_bytes(read())
        self.files = sorted(self.photos.iterdir())

    def indexing(self) -> Iterator[Row]:
        _ = self._store  # downloads and graphs are made once, and are not timed
        ours = [*UNITER, "index", "--images", self.photos, "--output-dir", self.folder / "timed"]
        commands = {"ours": lambda _: ours, "peer": lambda _: [*PLAIN, "index", self.photos, self.vectors]}
        yield from self._processes(f"Indexing {len(self.files)} photos", commands, VNNI_AND_AVX2.format(0.5), "")

    def searching(self) -> Iterator[Row]:
        torch.save(torch.stack([regions.features[0].float() for regions in self._store.values()]), self.vectors)
        texts = [f"{TEXTS['captions'][0]}, {time.time_ns() % 10**6 + turn}" for turn in range(self.setup.rounds)]
        commands = {  # no text's vector is on disk yet
            "ours": lambda turn: [*UNITER, "search", self.index, "--text", texts[turn]],
            "peer": lambda turn: [*PLAIN, "search", self.vectors, texts[turn]],
        }
        yield from self._processes("One search", commands, "at most 0.25×", "at most 50%")

    def warm_query(self) -> Iterator[Row]:
        index, plain = self._large, plain_siglip.PlainSiglip()
        vectors = torch.randn(index.num_photos, index.store.feature_size)
        asked: dict[str, Any] = {"ours": index.search, "peer": lambda text: plain.search(vectors, text)}
        texts = [text for texts in TEXTS.values() for text in texts]
        with patch("modeling_uniter.processing.graphs.TextVectors._read", return_value={}):  # each text is new
            for ask in asked.values():
                ask("a first query")
            contenders = {name: lambda turn, ask=ask: ask(texts[turn]) for name, ask in asked.items()}
            times = race(contenders, len(texts), self.setup.device, warm_up=False, with_rate=False)
        what, shares = f"A warm query over {index.num_photos:,} photos", ratios(times["ours"], times["peer"])
        yield Row(f"{what}, of plain SigLIP 2's time", shares, "×", VNNI_AND_AVX2.format(0.75))
        yield from _seconds(times)
        for kind, own in TEXTS.items():
            yield Row(f"… {kind}", [shares[texts.index(text)] for text in own])

    def recall(self) -> Iterator[Row]:
        def share(text: str) -> float:
            found = {hit["image"] for hit in self._large.search(text)}
            with patch("modeling_uniter.tasks.ranking.ALL_UP_TO", self._large.num_photos):
                return statistics.mean(hit["image"] in found for hit in self._large.search(text))

        for kind, texts in TEXTS.items():
            shares = list(map(share, texts[: 2 * self.setup.rounds]))
            what = (
                f"The top ten of {self._large.num_photos:,}, of those of scoring all: {len(shares)} queries on {kind}"
            )
            yield Row(f"{what}, the worst {min(shares):.0%}", [statistics.mean(shares)], "%", "90%")

    def update(self) -> Iterator[Row]:
        """Most of the files are hard links, which the index reads like any others."""
        (album := self.folder / "album").mkdir()
        for number in range(count := self._scaled(5000)):
            if number < (distinct := min(LARGE_PHOTOS, len(self.files))):
                Image.open(self.files[number]).convert("RGB").resize(LARGE_SIZE).save(album / f"{number}.jpg")
            else:
                (album / f"{number}.jpg").hardlink_to(album / f"{number % distinct}.jpg")
        opened = set[str]()
        sys.addaudithook(lambda event, arguments: opened.add(str(arguments[0])) if event == "open" else None)
        for what, target in ((f"Indexing {count:,} large photos", ""), ("An update of them with no change", "none")):
            opened.clear()
            started = time.perf_counter()
            build_index(output_dir=self.folder / "album index", images=album)
            taken, read = time.perf_counter() - started, sum(Path(name).parent == album for name in [*opened])
            yield Row(f"{what}, in {taken:.1f} s, reads", [read], "photos", target)

    def questions(self) -> Iterator[Row]:
        ours = pipeline("vqa", model=starter("vqa"))
        asked: dict[str, Any] = {"ours": lambda file, text: ours(image=str(file), question=text), "peer": _SmolVlm()}
        for ask in asked.values():
            ask(self.files[-1], "Is it ready?")
        kinds = zip(QUESTIONS, ("A question about a new photo", "A further one"), ("6×", "30×"), strict=True)
        for question, what, target in kinds:
            contenders = {
                name: lambda turn, ask=ask, text=question: ask(self.files[turn], text + "?" * turn)
                for name, ask in asked.items()
            }
            with patch("modeling_uniter.processing.graphs.TextVectors._read", return_value={}):
                times = race(contenders, 2 * self.setup.rounds, self.setup.device, warm_up=False, with_rate=False)
            yield Row(f"{what}, beside SmolVLM-256M", ratios(times["peer"], times["ours"]), "×", target)
            yield from _seconds(times)

    def epoch(self) -> Iterator[Row]:
        what, rows = "A second epoch of fine-tuning the starter, beside the earlier release", self._scaled(256)
        if not self.options.earlier:
            yield Row(f"{what} (needs --earlier)", [], "×", "3×")
            return
        command = [sys.executable, Path(__file__).with_name("second_epoch.py"), self.photos, str(rows)]
        checkouts = {"ours": Path(__file__).parents[2], "peer": self.options.earlier}
        _printed([*command, checkouts["ours"]])  # the earlier release keeps nothing between runs
        epochs = {name: _printed([*command, checkout]).split() for name, checkout in checkouts.items()}
        for title, epoch in ((what, 1), ("The first epoch of a second run", 0)):
            times = {name: [float(own[epoch])] for name, own in epochs.items()}
            yield Row(title, ratios(times["peer"], times["ours"]), "×", "3×")
            yield from _seconds(times)

    def _scaled(self, count: int) -> int:
        return max(round(count * self.options.scale), 2 * self.setup.rounds + 1)

    @cached_property
    def _store(self) -> RegionStore:
        return build_index(output_dir=self.index, images=self.photos).store

    @cached_property
    def _large(self) -> SearchIndex:
        real, count = RegionStore(self.options.store) if self.options.store else self._store, self._scaled(100_000)
        name = f"{count}-from-{len(real)}-{file_digest(Path(starter(), 'model.safetensors'))[:8]}"
        return SearchIndex(synthetic_index(real, count, Path(self.options.work_dir or self.folder, name)))

    def _processes(
        self, what: str, commands: dict[str, Callable[[int], list]], target: str, memory_target: str
    ) -> Iterator[Row]:
        peaks = {}

        def run(name: str, turn: int) -> None:
            shutil.rmtree(self.folder / "timed", ignore_errors=True)
            peaks[name] = int(_printed([sys.executable, "-c", _PEAK, *commands[name](turn)])) / 2**20

        contenders = {name: lambda turn, name=name: run(name, turn) for name in commands}
        times = race(contenders, self.setup.rounds, self.setup.device, warm_up=False, with_rate=False)
        what = f"{what}, as a whole process, of plain SigLIP 2's time"
        yield Row(what, ratios(times["ours"], times["peer"]), "×", target)
        yield from _seconds(times)
        memory = f"… peak memory: {peaks['ours']:.2f} GiB against {peaks['peer']:.2f}"
        yield Row(memory, [peaks["ours"] / peaks["peer"]], "%", memory_target)


def _printed(command: list) -> str:
    """Its last line."""
    if (process := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(process.stderr)
    return process.stdout.splitlines()[-1]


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
