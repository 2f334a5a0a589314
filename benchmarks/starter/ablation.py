"""Short runs of the starter's pre-training, each without one objective, scored on the held-out `train` photos.

    python -m benchmarks.starter.ablation ../shared/data work

The second folder is the one that `python -m starter_recipe` worked in.
"""

import argparse
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import yaml

from modeling_uniter import RegionStore, evaluate_model, train_model
from starter_recipe.__main__ import RECIPES

from .data import Data
from .pretraining import nouns, objective_lines

STEPS, REFERRING_STEPS, NOUNS = 400, 100, 400
LEFT_OUT = {"Nothing": (), "MLM": ("mlm",), "MRFR and MRC-kl": ("mrfr", "mrc_kl"), "WRA": ("wra",), "bind": ("bind",)}


def short_run(left_out: tuple[str, ...], flags: dict[str, Any]) -> Path:
    """The other objectives keep their numbers of updates."""
    recipe = yaml.safe_load((RECIPES / "3-pretrain.yaml").read_text("utf-8"))
    run = Path("-".join(["without", *left_out]))
    whole = sum(sum(corpus["mix"].values()) for corpus in recipe["corpora"])
    for corpus in recipe["corpora"]:
        corpus["mix"] = {name: ratio for name, ratio in corpus["mix"].items() if name not in left_out}
    steps = STEPS * sum(sum(corpus["mix"].values()) for corpus in recipe["corpora"]) // whole
    recipe |= {"max_steps": steps, "wra_weight": recipe["wra_weight"] * ("wra" not in left_out)}
    del recipe["validation_sets"]
    run.with_suffix(".yaml").write_text(yaml.safe_dump(recipe), "utf-8")
    train_model("pretrain", recipe=run.with_suffix(".yaml"), output_dir=run, **flags)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sample", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--only", nargs="+", choices=LEFT_OUT, default=list(LEFT_OUT))
    options = parser.parse_args()
    data, store = Data(options.sample.absolute(), options.work), RegionStore(options.work / "held_out/store")
    rows, flags = (
        [row for row in nouns(data, "train") if row["image"] in store],
        {"bf16": options.bf16, "save_strategy": "no"},
    )
    print("| Left out | Masked noun | Transport plan | Masked region's class | Referring |\n|---|---|---|---|---|")
    for title in options.only:
        with chdir(options.work), redirect_stdout(sys.stderr):
            run = short_run(LEFT_OUT[title], flags)
            filled, placed, _ = objective_lines(data, run, rows[:NOUNS], store)
            regions = evaluate_model(run, "held_out/captions.jsonl", regions=store, objectives={"mrc_kl": 1})
            tuning = {"recipe": RECIPES / "4-referring.yaml", "max_steps": REFERRING_STEPS, "batch_tokens": 1000}
            train_model("referring", model=run, output_dir=f"{run}-referring", **tuning, **flags)
            pointing = evaluate_model(f"{run}-referring", "held_out/described/referring.jsonl", regions=store)
        figures = (filled.ours, placed.ours, regions["mrc_kl_accuracy"], pointing["accuracy"])
        print(f"| {title} | {' | '.join(f'{figure:.1f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
