"""What the tests share: the reference files, tiny models and random inputs."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from modeling_uniter import Regions, RegionStore, UniterConfig, UniterTrainer
from modeling_uniter.data.extraction import StoreWriter
from modeling_uniter.processing.model_names import model_folder

ROOT = Path(__file__).parent.parent
FEATURES, CLASSES = 24, 7
CLASS_NAMES = ["background", "cat", "dog", "N/A", "person", "teddy_bear", "bus"]
PAPERS_OBJECTIVES = {"itm": 2, "mlm": 2, "mrfr": 1, "mrc_kl": 1}


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(relative):
    """A path among the reference files and sample data, which lie beside the checkout and are not part of it."""
    candidates = [folder / "shared" / relative for folder in (ROOT.parent, ROOT)]
    return next((path for path in candidates if path.exists()), None) or unavailable(f"shared/{relative} is absent")


def hub_model(name):
    try:
        model_folder(name)
    except Exception as error:
        unavailable(f"{name} cannot be downloaded: {error!r:.100}")
    return name


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def run_python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@contextmanager
def interrupted_after(updates):
    """Ctrl-C comes during the next update of the training inside."""
    plain = UniterTrainer.training_step

    def interrupted(trainer, *arguments):
        if trainer.state.global_step == updates:
            signal.raise_signal(signal.SIGINT)
        return plain(trainer, *arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(UniterTrainer, "training_step", interrupted)
        yield


def tiny_config(**changes):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 20}
    others = {"vocab_size": 120, "region_feature_size": FEATURES, "num_region_classes": CLASSES}
    return UniterConfig(**(sizes | others | {"initializer_range": 0.3} | changes))


def random_inputs(words=(5, 2, 7), regions=(3, 6, 1), seed=0):
    """A ragged batch whose padding holds values that would show if they leaked."""
    generator = torch.Generator().manual_seed(seed)
    text_mask, region_mask = (torch.arange(max(n)) < torch.tensor(n)[:, None] for n in (words, regions))
    return {
        "input_ids": torch.randint(1, 100, text_mask.shape, generator=generator),
        "attention_mask": text_mask.long(),
        "region_features": torch.randn(*region_mask.shape, FEATURES, generator=generator),
        "region_positions": torch.rand(*region_mask.shape, 7, generator=generator),
        "region_mask": region_mask.long(),
    }


def random_regions(count=4, seed=0, width=FEATURES, **fields):
    generator = torch.Generator().manual_seed(seed)
    starts = torch.rand(count, 2, generator=generator) * 40
    probs = torch.rand(count, CLASSES, generator=generator).softmax(1).half()
    features = torch.randn(count, width, generator=generator).half()
    return Regions(features, torch.cat([starts, starts + 20], 1), (100, 80), **({"class_probs": probs} | fields))


def detected_regions(seed):
    """The whole photo, and boxes that a detector is sure of."""
    generator = torch.Generator().manual_seed(seed)
    count = 2 + seed % 5
    starts, sides = torch.rand(count, 2, generator=generator) * 60, 10 + torch.rand(count, 2, generator=generator) * 30
    classes = torch.tensor([1, 2, 4, 5, 6])[torch.randint(5, (count,), generator=generator)]
    boxes = torch.cat([torch.tensor([[0.0, 0, 100, 100]]), torch.cat([starts, starts + sides], 1)])
    probs = torch.eye(CLASSES)[[0, *classes.tolist()]].half()
    return Regions(torch.randn(count + 1, FEATURES, generator=generator).half(), boxes, (100, 100), probs)


def detected_store(path, count=30):
    with StoreWriter(path, None, CLASS_NAMES) as writer:
        for seed in range(count):
            writer.add(f"{seed}.jpg", detected_regions(seed), f"{seed:032x}", False, f"{seed:032x}")
    return RegionStore(path)


def aligned_model(model_class, **changes):
    """Every weight is random, and some words name classes."""
    model = model_class(tiny_config(additions={"aligned": {"classes": CLASS_NAMES}}, **changes)).eval()
    binding = model.base_model.binding
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if not weight.any() or "binding.context" in name:
                weight.normal_(std=0.02)
        binding.classes.copy_(model.get_input_embeddings().weight[1:CLASSES])
    return model


def aligned_inputs(**sizes):
    inputs, generator = random_inputs(**sizes), torch.Generator().manual_seed(1)
    sentences = torch.randn(len(inputs["input_ids"]), FEATURES, generator=generator)
    classes = 6 * torch.randn(*inputs["region_mask"].shape, CLASSES, generator=generator)
    more = {"text_features": torch.nn.functional.normalize(sentences), "region_classes": classes.softmax(2)}
    return inputs | more | {"input_ids": inputs["input_ids"] % 12 + 1}
