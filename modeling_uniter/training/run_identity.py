"""What makes two runs the same one: the options that shape the weights, and the content of what they read."""

from collections.abc import Mapping
from pathlib import Path

from ..runtime.errors import UserError
from ..runtime.identity import Identity, identity_of

# These do not shape the weights, so they may change when a run goes on.
_FREE_OPTIONS = (
    *("output_dir", "resume_from_checkpoint", "disable_tqdm", "report_to", "run_name", "project", "push_to_hub"),
    *("log_", "logging_", "save_", "dataloader_", "hub_", "ddp_", "use_cpu", "eval_batch_tokens", "torch_compile"),
    *("gradient_checkpointing", "activation_checkpointing"),
)


class OtherRun(UserError):
    """The output folder holds a run that differs from this one in the parts named by `changed`."""

    def __init__(self, folder: Path, finished: bool, changed: list[str], remedy: str = "") -> None:
        self.changed = [name if " " in name else f"--{name.replace('_', '-')}" for name in changed]
        super().__init__(
            f"{folder} holds {'a finished' if finished else 'an unfinished'} run that differs from this one in "
            f"{', '.join(self.changed)}. Choose another --output-dir{remedy}, or replace it with --overwrite."
        )


def options_identity(options: Mapping[str, object]) -> Identity:
    return identity_of({name: value for name, value in options.items() if not name.startswith(_FREE_OPTIONS)})
