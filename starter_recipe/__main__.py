"""Make the starter, by the package's own commands. After a stop, the same command goes on.

python -m starter_recipe ../shared/data work
"""

import argparse
import shlex
import sys
from contextlib import chdir
from pathlib import Path

from modeling_uniter.checkpoints.starter import FILES, PACKED, VERSION
from uniter_command import main as uniter

from .packing import pack
from .tables import write_tables

RECIPES = Path(__file__).parent
TEXTS = "boxes/captions.jsonl --texts boxes/phrases.jsonl boxes/questions.jsonl"
# Each with the file or folder that shows it to be done, where it does not see that by itself.
PREPARATION = {
    "extract --boxes boxes/boxes.jsonl --without-photos --output-dir boxes/store": "",
    "describe --regions boxes/store --max-photos 8000 --output-dir boxes/described": "boxes/described/vqa.jsonl",
}
for seed, part in enumerate(("photos", "held_out")):
    PREPARATION |= {
        f"extract {part}/images --output-dir {part}/store": "",
        f"extract --boxes {part}/boxes.jsonl --without-photos --output-dir {part}/annotated": "",
        f"describe --regions {part}/store --annotated {part}/annotated --captions {part}/captions.jsonl {TEXTS} "
        f"--seed {seed} --output-dir {part}/described": f"{part}/described/searches.jsonl",
    }
RUNS = {"1-read": "pretrain", "2-judge": "pretrain", "3-pretrain": "pretrain", "4-referring": "referring"}
RUNS |= {"5-vqa": "vqa", "6-vqa-looks": "vqa"}
SHIPPED = {"pretrain": "3-pretrain", "referring": "4-referring", "vqa": "6-vqa-looks"}


def build(data: Path, work: Path, output_dir: Path, flags: list[str], most_rows: int | None = None) -> None:
    """`flags` go to each `uniter train`."""
    if not (work / "held_out/images").exists():
        write_tables(data, work, most_rows)
    commands = [shlex.split(line) for line, done in PREPARATION.items() if not (done and (work / done).exists())]
    for name, task in RUNS.items():
        commands.append(["train", task, "--recipe", str(RECIPES / f"{name}.yaml"), "--output-dir", name, *flags])
    with chdir(work):
        for command in commands:
            print("uniter", shlex.join(command), file=sys.stderr)
            if status := uniter(command):
                raise SystemExit(status)
    output_dir.mkdir(parents=True, exist_ok=True)
    places = {task: (work / run, output_dir / f"{FILES[VERSION][task]}.npz") for task, run in SHIPPED.items()}
    for task, (run, packed) in places.items():
        pack(run, packed, None if task == "pretrain" else places["pretrain"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds coco/ and without_photos/")
    parser.add_argument("work", type=Path, help="for the tables, the stores and the runs")
    parser.add_argument("--output-dir", type=Path, default=PACKED, help="default: the package's own")
    parser.add_argument("--most-rows", type=int, metavar="N", help="of the photos and of each large file, for a trial")
    parser.epilog = "Other flags, such as --bf16 or --max-steps, go to each `uniter train`."
    options, flags = parser.parse_known_args()
    build(**vars(options), flags=flags)


if __name__ == "__main__":
    main()
