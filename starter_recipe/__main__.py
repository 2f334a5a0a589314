"""Rebuild the starter from the COCO sample, into the package.

uniter extract ../shared/data/coco/images-*.tar --output-dir store
python -m starter_recipe ../shared/data/coco store
"""

import argparse
from pathlib import Path

from transformers import set_seed

from modeling_uniter import RegionStore
from modeling_uniter.checkpoints.checkpoint import Checkpoint
from modeling_uniter.checkpoints.starter import PACKED, pack

from .building import named_encoder, processor_for, trained
from .card import origin
from .corpus import Corpus
from .sample import Sample

NAMING_STEPS, STEPS = 500, {"retrieval": 5200, "referring": 800, "vqa": 700}
CHAINS = (("retrieval", "vqa"), ("referring",))  # a task starts from the one before it
SEED = 0


def build(sample: Path, regions: Path, output_dir: Path, share: float) -> None:
    set_seed(SEED)
    processor = processor_for(store := RegionStore(regions))
    corpus = Corpus(Sample(sample), store, processor, SEED)
    output_dir.mkdir(parents=True, exist_ok=True)
    named = named_encoder(store, processor, corpus, max(round(share * NAMING_STEPS), 1))
    for tasks in CHAINS:
        start = named
        for task in tasks:
            model = trained(task, start, corpus, steps := max(round(share * STEPS[task]), 1), SEED)
            pack(model, processor, origin(task, len(corpus.sample.photos), steps), output_dir / f"{task}.npz")
            start = Checkpoint(task, model.config, model.state_dict(), processor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sample", type=Path, help="the folder coco/")
    parser.add_argument("regions", type=Path, help="a store of its photos, from the default extractor")
    parser.add_argument("--output-dir", type=Path, default=PACKED, help="default: the package's own")
    parser.add_argument("--share", type=float, default=1.0, help="of the updates, for a trial")
    build(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
