"""What a run may replace in its output folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ..data.files import PathLike
from .arguments import UniterTrainingArguments

MODEL_FILES = ("config.json", "model*.safetensors*", "adapter_*")
STATE_FOLDERS = ("checkpoint-*",)


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def remove_earlier(args: UniterTrainingArguments, patterns: Sequence[str]) -> None:
    for path in _matching(Path(args.output_dir), patterns) if args.should_save else []:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def check_output(folder: Path, may_replace: bool, adapter_base: PathLike | None) -> None:
    found = _matching(folder, (*MODEL_FILES, *STATE_FOLDERS))
    if found and adapter_base and Path(adapter_base).resolve() in [path.resolve() for path in (folder, *found)]:
        raise ValueError(f"An adapter needs its base {adapter_base}, which it would replace. Change --output-dir.")
    if found and not may_replace:
        raise ValueError(
            f"{folder} already holds a model or checkpoints. Choose another --output-dir, continue with "
            f"--resume-from-checkpoint {folder}/checkpoint-N, or replace them with --overwrite."
        )
