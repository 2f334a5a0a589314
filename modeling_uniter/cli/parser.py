"""The parser that every command fills, the flags that several share, and what holds while any command runs.

A search starts without PyTorch and Transformers, so what needs them imports them.
"""

import argparse
import errno
import io
import json
import os
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from typing import Any

from PIL import Image

from ..processing.graphs import RUNTIMES, use_runtime
from ..runtime.errors import UserError
from ..runtime.files import FULL_DISK_ADVICE
from ..runtime.processes import arguments, is_main, termination_unwinds

Options = dict[str, Any]
Run = Callable[..., object]  # it gets the flags that were given as keywords, and its result is printed
Picker = Callable[[argparse.Namespace], Collection[str]]  # of options, given the arguments before --help

MOST_PIXELS = 500_000_000  # Pillow's own limit would refuse a 200-megapixel phone photo
# These join the processes of a launch before they run. `train` does so by its arguments.
JOINING = ("extract", "describe", "evaluate", "predict", "index", "shortlist", "ablate", "probe")
_OF_EXTRACTOR = "extractor."  # before the names of its settings, which a plugin chooses


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flag_value(kind: object, text: str) -> object:
    from ..runtime.options import typed

    try:
        return typed("it", text, kind)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


class NameMapping(argparse.Action):
    """A repeatable NAME=OTHER option, collected in a dictionary."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: object, value: Any, option: str | None = None
    ) -> None:
        name, equals, other = (part.strip() for part in value.partition("="))
        mapping = getattr(namespace, self.dest) or {}
        if name == "text" and other and mapping.get(name, other) not in (other, ""):
            other = f"{mapping.pop(name)}+{other}"
        if not name or not equals or mapping.get(name, other) != other:
            parser.error(f"{option} takes {self.metavar} once for each name, not '{value}'")
        setattr(namespace, self.dest, mapping | {name: other})


class _Help(argparse.Action):
    """Lists the options that the `Picker` in `const` picks."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, *unused: object) -> None:  # type: ignore[override]
        shown = self.const(namespace)
        for action in parser._actions:
            if action.option_strings and action.dest not in shown and not isinstance(action, _Help):
                action.help = argparse.SUPPRESS
        parser.print_help()
        parser.exit()


class Parser(argparse.ArgumentParser):
    """Numbers are read as in a recipe. A flag that is not given is left to the function's default."""

    def __init__(self, command: str, declare: Callable[["Parser"], Run]) -> None:
        super().__init__(f"uniter {command}", description=declare.__doc__, allow_abbrev=False, add_help=False)
        self.add_argument("-h", "--help", action="help", help="show this help")
        for kind in (int, float):
            self.register("type", kind, partial(_flag_value, kind))
        self.command, self.function = command, declare(self)

    def given(self, argv: Sequence[str]) -> Options:
        """The extractor's flags come together under `extractor`, as keywords of `extractor_for`."""
        options: Options = {}
        for dest, value in vars(self.parse_args(argv)).items():
            if value is not None:
                holder = options.setdefault("extractor", {}) if dest.startswith(_OF_EXTRACTOR) else options
                holder[dest.removeprefix(_OF_EXTRACTOR)] = value
        return options

    def shorten_help(self, main: Picker, hidden: Picker) -> None:
        """`--help` lists the `main` options, and `--help-all` all but the `hidden` ones."""

        def others(namespace: argparse.Namespace) -> Collection[str]:
            return {action.dest for action in self._actions}.difference(hidden(namespace))

        self._optionals.conflict_handler = "resolve"
        self.add_argument("-h", "--help", action=_Help, nargs=0, const=main, help="show the main options")
        self.add_argument("--help-all", action=_Help, nargs=0, const=others, help="show every option")

    def add(self, name: str, metavar: str | None = None, help: str | None = None, **options: Any) -> None:
        self.add_argument(name, metavar=metavar, help=help, **options)

    def add_list(self, name: str, metavar: str, help: str | None = None, **options: Any) -> None:
        self.add(name, metavar, help, action="extend", nargs="+", **options)

    def add_switch(self, name: str, help: str) -> None:
        self.add(name, help=help, action="store_const", const=True)

    def add_task_flag(self) -> None:
        from ..tasks.registry import TASKS

        self.add("--task", choices=list(TASKS), help="default: the checkpoint's own")

    def add_device_flags(self) -> None:
        self.add("--device", "DEVICE", "such as cpu, cuda:1 or mps; default: cuda where there is one, else cpu")
        self.add_runtime_flag()

    def add_runtime_flag(self) -> None:
        summary = "torch keeps the networks on PyTorch; default: auto, which runs them as ONNX graphs on a CPU"
        self.add("--runtime", type=str.lower, choices=RUNTIMES, help=summary)

    def add_reading_flags(self, list_cells: bool = False) -> None:
        summary = "read a column under another name, such as text=caption or text=title+brand; repeatable"
        self.add("--column", "OURS=YOURS", summary, dest="columns", action=NameMapping)
        self.add("--encoding", "NAME", "of the tables, such as cp1252; default: UTF-8")
        if list_cells:
            self.add("--list-separator", "MARK", "between a cell's answers: , ; | or none")

    def add_split_flags(self, required: bool = False) -> None:
        self.add_list("--train", "TABLE", "training tables; they unite", required=required)
        self.add_list("--validation", "TABLE", "default: the rows whose `split` is validation")
        self.add("--validation-fraction", "F", "share of photos to set aside instead", type=float)
        self.add("--train-split", "NAME", "a split, several as a,b or all; default: train")
        self.add("--validation-split", "NAME", "the same; without --validation, from --train")
        self.add_switch("--allow-overlap", "validate on photos that are trained on too, where that is meant")

    def add_region_flags(self) -> None:
        self.add_list("--regions", "STORE", "region stores or image databases; they unite")
        self.add_list("--images", "PHOTOS", "folders or archives to extract first")
        self.add_list("--extra-regions", "STORE", "regions to append to each photo's")

    def add_selection_flags(self) -> None:
        group = self.add_argument_group("regions to take from the original's image databases and npz files")
        group.add_argument("--conf-th", type=float, help="confidence that a box must exceed, or -1 (default: 0.2)")
        group.add_argument("--min-bb", type=int, help="fewest boxes (default: 10)")
        group.add_argument("--max-bb", type=int, help="most boxes (default: 100)")
        group.add_argument("--num-bb", type=int, help="with --conf-th -1, this many boxes (default: 36)")

    def add_training_flags(self, kind: type, **summaries: str) -> None:
        """One for each field of these `TrainingArguments`. `summaries` replace their help."""
        from transformers import HfArgumentParser

        group = self.add_argument_group("training arguments")
        for action in HfArgumentParser(kind, add_help=False)._actions:
            action.default, action.required = None, action.dest == "output_dir"
            action.help = summaries.get(action.dest, action.help)
            action.metavar = {int: "N", float: "X"}.get(action.type, action.metavar)  # type: ignore[arg-type]
            group._add_action(action)
            shown = [name for name in action.option_strings if "_" not in name]  # every spelling works
            action.option_strings = shown[:1]

    def add_extractor_flags(self) -> None:
        """One for each setting of the extractors. Add them last: a plugin's may bear a name that is taken."""
        from ..processing.extractor_base import DEFAULT_EXTRACTOR, EXTRACTORS

        group = self.add_argument_group("extractor")
        summary = f"default: {DEFAULT_EXTRACTOR}"
        group.add_argument("--extractor", dest=_OF_EXTRACTOR + "extractor", choices=list(EXTRACTORS), help=summary)
        described = {key: kind.described_settings() for key, kind in EXTRACTORS.items()}
        for name, setting in (item for settings in described.values() for item in settings.items()):
            defaults = {key: settings[name].default for key, settings in described.items() if name in settings}
            users = "; ".join(key if default is None else f"{key}: {default}" for key, default in defaults.items())
            with suppress(argparse.ArgumentError):  # extractors share settings
                summary = f"{setting.metadata.get('help', '')} ({users})".replace("%", "%%")
                group.add_argument(flag(name), dest=_OF_EXTRACTOR + name, metavar="X", help=summary)


def run_command(parser: Parser, argv: Sequence[str]) -> None:
    """Call the command's function with the flags, and print the result."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows would take only the local code page
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    name, options = parser.command, parser.given(argv)
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # Pillow warns at this, and refuses at twice this
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    use_runtime(options.pop("runtime", None))
    if name != "search":
        _take_device(options, name in JOINING)
    noted = arguments.set([name, *argv])
    try:
        with termination_unwinds(), redirect_stdout(sys.stderr):  # libraries print; standard output is for the result
            result = parser.function(**options)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(f"{error}. {FULL_DISK_ADVICE}") from error
        raise
    finally:
        arguments.reset(noted)
    if is_main() and result is not None:
        print(json.dumps(result, indent=2, ensure_ascii=False))


def _take_device(options: Options, joins: bool) -> None:
    """A device that is not there is refused before any work."""
    import torch
    from accelerate import PartialState

    from ..processing.extractor_base import choose_device

    named = choose_device(options["device"]).type if "device" in options else None
    if joins:  # Accelerate joins CPUs only when told that there is nothing else, and Apple's GPU joins none
        is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
        only_cpus = not torch.accelerator.is_available() or (is_launched and torch.backends.mps.is_available())
        PartialState(cpu=named in ("cpu", "mps") or bool(options.get("use_cpu")) or only_cpus)
