"""What runs tell of themselves: provenance, a model card, uploads to the Hub, and tables over several seeds."""

import logging
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from huggingface_hub import CommitInfo
from pydantic import Field
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import HubStrategy
from typing_extensions import TypedDict

from ..checkpoints.cards import Origin, code, public_name
from ..checkpoints.hub_files import CARD
from ..checkpoints.publishing import Repository, stage
from ..data.examples import Examples
from ..data.table_files import write_csv
from ..runtime.errors import UserError
from ..runtime.files import OwnedFolder, json_text
from ..runtime.options import Options, typed
from ..runtime.processes import command, hardware, on_main, versions
from .arguments import examples_per_update, own_options
from .run_folder import step_of

logger = logging.getLogger(__name__)

ARGUMENTS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "label_smoothing_factor"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm", "seed"),
)
_NOT_RESULTS = r"(runtime|_per_second|preparation_time|^epoch)$"
Result = Mapping[str, Any]
REPORTS = ("seeds.json", "seeds.md", "seeds.csv", "seeds.tex")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
_LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "±": r"$\pm$"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}


def describe_run(trainer: Trainer) -> Origin:
    """Of a `UniterTrainer`'s present weights."""
    model, state = trainer.model, trainer.state
    results = {
        data: {
            name: float(value)
            for name, value in figures.items()
            if not re.search(_NOT_RESULTS, name) and isinstance(value, int | float)
        }
        for data, figures in trainer.progress.results.get(state.global_step, {}).items()
    }
    story, settings = f"It was trained here for {state.global_step:,} updates.", _settings(trainer)
    keeps_best, step = trainer.keep_best or trainer.args.load_best_model_at_end, state.global_step
    if not step:
        story, settings = "It has not been trained here.", {}
    elif trainer.final_scores and state.best_global_step == 0:
        step = 0
        story = (
            f"These are the weights that its run began with: after {state.global_step:,} updates they still did best "
            f"on the validation data."
        )
    elif keeps_best and state.best_global_step and not trainer.is_in_train:
        story += f" These are its weights after {state.best_global_step:,}, which did best on the validation data."
        settings["metric_for_best_model"] = trainer.args.metric_for_best_model
    objectives: dict[str, float] = {}  # some of those asked for may have dropped out, or never been drawn
    for place, (_, name, ratio) in enumerate(trainer.stream.sources if trainer.stream is not None else ()):
        if place in trainer.progress.cursors:
            objectives.setdefault(name, ratio)
    purpose = trainer.task.purpose_after(objectives) if trainer.task and step else None
    if objectives and "objectives" in settings:
        settings["objectives"] = objectives
    trained = [corpus.examples for corpus in trainer.corpora]
    facts = {"Training data": "; ".join(map(_describe, trained))} if trained and state.global_step else {}
    if results and trainer.held_out:
        facts["Validation data"] = "; ".join(_describe(examples, trained) for examples in trainer.held_out.values())
    record = provenance(trainer)
    machine = {name: ", ".join(its) if isinstance(its, list) else its for name, its in record["hardware"].items()}
    facts["Command"] = code(shlex.join(map(_public_word, record["command"])))
    facts["Versions"] = ", ".join(code(f"{name} {version}") for name, version in record["versions"].items())
    facts["Hardware"] = "; ".join(f"{name.replace('_', ' ')} {code(its)}" for name, its in machine.items() if its)
    if record["data"]:
        facts["Data digests"] = "; ".join(f"{code(name)}: {code(its[:16])}" for name, its in record["data"].items())
    return Origin(story, facts, model.name_or_path or None, settings, results, purpose=purpose)


def provenance(trainer: Trainer) -> dict[str, Any]:
    """A data digest changes with the rows and with their regions, but not when files move."""
    parts = {"training": [corpus.examples for corpus in trainer.corpora], "validation": trainer.held_out.values()}
    data = {
        f"{role} {number}, {data_name(examples)}": examples.digest()
        for role, sets in parts.items()
        for number, examples in enumerate(sets, 1)
    }
    return {"command": command(), "versions": versions(), "hardware": hardware(trainer.args.device), "data": data}


def _public_word(word: str) -> str:
    """A card is published, so of a path or an address it has only the end."""
    parts = word.partition("?")[0].split("=")
    return "=".join(public_name(part) if re.search(r"[/\\]", part) else part for part in parts)


def _settings(trainer: Trainer) -> dict[str, object]:
    args, model, collator, own = trainer.args, trainer.model, trainer.data_collator, own_options(trainer.args)
    batch = {"batch_tokens": own.batch_tokens} if own.batch_tokens else {"batch_size": examples_per_update(args)}
    settings: Options = batch | {"max_steps": trainer.state.max_steps, "head_lr_multiplier": own.head_lr_multiplier}
    settings |= {name: getattr(value := getattr(args, name), "value", value) for name in ARGUMENTS}
    settings["precision"] = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    if adapter := getattr(model, "active_peft_config", None):
        settings["lora_rank"] = getattr(adapter, "r", None)
    if trainer.teacher is not None:
        settings["teacher"] = public_name(trainer.teacher.name)
        settings |= {"teacher_weight": own.teacher_weight, "teacher_temperature": own.teacher_temperature}
    known = model.config.to_dict() | getattr(collator, "__dict__", {}) | trainer.settings
    for name in trainer.task.settings if trainer.task else ():
        if isinstance(value := known.get(name), int | float | Mapping | str):
            settings[name] = public_name(value) if isinstance(value, str) else value
    if "answers" in known:  # a whole list would fill the card
        settings["answers"] = model.config.num_labels
    return settings


def data_name(examples: Examples) -> str:
    chunks = examples.table["source"].chunks
    sources = dict.fromkeys(name for chunk in chunks for name in chunk.unique().to_pylist())
    return " + ".join(" ".join(public_name(source).split()) for source in sources)


def _describe(examples: Examples, trained: Sequence[Examples] = ()) -> str:
    text = f"{code(data_name(examples))}: {len(examples):,} examples on {len(examples.keys):,} photos"
    shared = np.sum(np.any([np.isin(examples.photo_hashes, part.photo_hashes) for part in trained], axis=0))
    return f"{text}, of which {shared:,} were also trained on" if shared else text


def repository_of(args: TrainingArguments, **given: str | bool | None) -> Repository:
    options = {"private": args.hub_private_repo, "revision": args.hub_revision, "token": args.hub_token}
    options |= {name: value for name, value in given.items() if value is not None}
    return Repository(args.hub_model_id or Path(args.output_dir).absolute().name, **options)


class Uploads:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # one keeps the commits in order
        self._last: Future[CommitInfo] | None = None

    def start(self, source: Path, repository: Repository, message: str | None, whole_as: str | None = None) -> Future:
        """It is staged now, since the run goes on to change and delete its files."""
        scratch = tempfile.TemporaryDirectory()
        folder = Path(scratch.name)
        files = stage(source, folder, repository.name)
        if whole_as:
            shutil.copytree(source, folder / whole_as, ignore=shutil.ignore_patterns("training_args.bin", CARD))
            files |= {path.relative_to(folder).as_posix(): path for path in (folder / whole_as).rglob("*.*")}

        def work() -> CommitInfo:
            with scratch:
                return repository.publish(files, message)

        self._last = self._thread.submit(work)
        return self._last

    def offer_state(self, state: Path, repository: Repository, args: TrainingArguments) -> None:
        is_busy = self._last is not None and not self._last.done()
        if args.hub_strategy != HubStrategy.END and (args.hub_always_push or not is_busy):
            names = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: state.name}
            message = f"Training in progress, step {step_of(state)}"
            self.start(state, repository, message, names.get(args.hub_strategy)).add_done_callback(_report)

    def wait(self) -> None:
        if self._last is not None:
            self._last.exception()


def _report(job: Future) -> None:
    if error := job.exception():
        logger.warning("Training goes on, though this upload failed: %s", error)


def checked_seeds(seeds: object, options: Mapping[str, object] | None = None) -> list[int]:
    numbers = typed("seeds", seeds, list[Annotated[int, Field(ge=0, lt=2**32)]])
    if not numbers or len(set(numbers)) < len(numbers):
        raise UserError("Give one or more different seeds.")
    if options and options.get("seed") is not None:
        raise UserError("Give --seed or --seeds, not both.")
    return numbers


def over_seeds(results: Mapping[int, Result]) -> dict[str, Any]:
    """`mean` and `std` have the shape of a result, and its numbers alone. With one seed, each `std` is None."""

    def summed_up(parts: list[Result], kind: str) -> dict[str, object]:
        shared = {name: [part[name] for part in parts] for name in parts[0] if all(name in part for part in parts)}
        return {
            name: summed_up(values, kind) if isinstance(values[0], Mapping) else dict(spread(values))[kind]
            for name, values in shared.items()
            if all(isinstance(value, Mapping | int | float) for value in values)
        }

    every = list(results.values())
    by_seed = {str(seed): result for seed, result in results.items()}
    return {"seeds": by_seed, "mean": summed_up(every, "mean"), "std": summed_up(every, "std")}


def train_each_seed(train: Callable[..., Result], seeds: list[int], output_dir: Path) -> dict[str, Any]:
    """`train` takes `seed` and `output_dir`, and knows a run that is finished."""
    folder, results = OwnedFolder(output_dir, "seeds"), {}
    folder.require_free(REPORTS)
    for seed in seeds:
        own, first = output_dir / f"seed-{seed}", output_dir / f"seed-{seeds[0]}"
        on_main(lambda: _share_regions(first, own, folder))  # noqa: B023
        results[seed] = train(seed=seed, output_dir=own)
    summary = over_seeds(results)
    rows = {
        name: {f"seed {seed}": result[name] for seed, result in results.items()}
        | {"mean": spread([result[name] for result in results.values()])}
        for name in summary["mean"]
    }

    def write() -> None:
        with folder.draft() as draft:
            (draft / "seeds.json").write_text(json_text(summary), "utf-8")
            (draft / "seeds.md").write_text((table := ResultTable("Figure", rows, ".4g")).markdown(), "utf-8")
            write_tables([table], draft / "seeds")
            folder.install(draft)

    on_main(write)
    return summary


def _share_regions(first: Path, other: Path, folder: OwnedFolder) -> None:
    """Photos are extracted for the first seed alone."""
    if (first / "regions").is_dir() and not other.exists():
        with folder.draft() as draft:
            shutil.copytree(first / "regions", draft / "run" / "regions")
            (draft / "run").rename(other)


class Spread(TypedDict):
    mean: float
    std: float | None
    seeds: list[float]


Cell = Spread | float | str | None


def spread(values: Sequence[float]) -> Spread:
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return {"mean": float(np.mean(values)), "std": deviation, "seeds": list(values)}


class ResultTable(NamedTuple):
    """`rows` has each row's cells by column. A number is shown as `number`, such as "+.1f"."""

    title: str
    rows: Mapping[str, Mapping[str, Cell]]
    number: str = ".1f"

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for cells in self.rows.values() for column in cells))

    def shown(self) -> list[list[str]]:
        """The header, and then the rows."""
        columns = self.columns
        rows = ([name, *(self._text(cells.get(column)) for column in columns)] for name, cells in self.rows.items())
        return [[self.title, *columns], *rows]

    def markdown(self) -> str:
        header, *rows = ([re.sub(r"[|<\[`\\]", r"\\\g<0>", cell) for cell in row] for row in self.shown())
        return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))

    def latex(self) -> str:
        escapes = str.maketrans(_LATEX)
        header, *rows = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in self.shown())
        opening = rf"\begin{{tabular}}{{l{'r' * len(self.columns)}}}"
        return "\n".join([opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])

    def _text(self, cell: Cell) -> str:
        if isinstance(cell, dict):
            deviation = "" if cell["std"] is None else f" ± {cell['std']:{self.number.lstrip('+')}}"
            return self._text(cell["mean"]) + deviation
        return " ".join((cell or "").split()) if isinstance(cell, str | None) else f"{cell:{self.number}}"


def write_tables(tables: Sequence[ResultTable], stem: Path) -> None:
    """`stem`.tex has a `tabular` for each, and `stem`.csv a line for each cell, unrounded."""
    stem.with_suffix(".tex").write_text("\n".join(table.latex() for table in tables), "utf-8")
    lines: list[list[object]] = [["table", "row", "column", "value", "std", "seeds"]]
    for table in tables:
        for name, cells in table.rows.items():
            for column, cell in cells.items():
                if isinstance(cell, dict):
                    lines.append([table.title, name, column, cell["mean"], cell["std"], len(cell["seeds"])])
                elif cell is not None:
                    lines.append([table.title, name, column, cell, None, None])
    write_csv(lines, stem.with_suffix(".csv"))
