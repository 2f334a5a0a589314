"""What a run has done so far, beyond Trainer's own state. Each saved state holds it, so a resumed run reports all."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from accelerate import Accelerator

from ..data.sampling import Cursor
from ..tasks.task import Metrics
from .states import read_record


@dataclass
class Progress:
    cursors: dict[int, Cursor] = field(default_factory=dict)  # by source
    results: dict[int, dict[str, Metrics]] = field(default_factory=dict)  # by update, then by data set
    loss_sum: float = 0.0  # of this process
    updates: int = 0  # that `loss_sum` covers
    unlogged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # losses, by objective

    @classmethod
    def read(cls, state: Path) -> Self:
        record = read_record(state)
        cursors = {int(source): cursor for source, cursor in record.get("cursors", {}).items()}
        results = {int(step): figures for step, figures in record.get("results", {}).items()}
        return cls(cursors, results, *record.get("loss", ()))

    def record(self, accelerator: Accelerator) -> dict[str, object]:
        return {"cursors": self.cursors, "results": self.results, "loss": (self._total(accelerator), self.updates)}

    def mean_loss(self, accelerator: Accelerator) -> float:
        return self._total(accelerator) / max(self.updates, 1)

    def take_losses(self, objectives: list[str], accelerator: Accelerator) -> dict[str, float]:
        """Each objective's mean since the last call, over all processes."""
        losses = [self.unlogged.pop(name, []) for name in objectives]
        table = torch.tensor([[sum(values), len(values)] for values in losses], device=accelerator.device)
        rows = zip(objectives, accelerator.reduce(table.float(), "sum").tolist(), strict=True)
        return {f"{name}_loss": total / count for name, (total, count) in rows if count}

    def _total(self, accelerator: Accelerator) -> float:
        return float(accelerator.reduce(torch.tensor(self.loss_sum, device=accelerator.device), "mean"))
