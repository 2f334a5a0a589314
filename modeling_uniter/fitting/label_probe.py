"""A linear probe that is pulled towards the labels' own names, and not towards zero.

So a label with few rows is known by its name, and one with many by them. Cross-validation sets the pull.
"""

from itertools import product

import numpy as np
import torch
from sklearn.model_selection import GroupKFold

from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import classification_loss, with_label_offsets

PULLS, GUESS_SHARES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.3, 3.0), (0.0, 0.5, 1.0)
FOLDS, MOST_TRIED = 5, 1500
BIAS_SCALE = 0.3  # as a feature, so that the bias is pulled less than the weights


def fit_probe(
    features: torch.Tensor, labels: torch.Tensor, photos: np.ndarray, guess: torch.Tensor, config: UniterConfig
) -> dict[str, torch.Tensor]:
    """The state of a linear layer. `guess` is labels × features."""
    centre = features.mean(0)
    is_regression = config.problem_type == "regression"
    level, spread = (labels.mean(), labels.std(correction=0) + 1e-9) if is_regression else (0, 1)
    labels, guess = ((labels - level) / spread, 0 * guess) if is_regression else (labels, guess)
    inputs = torch.nn.functional.pad(features - centre, (0, 1), value=BIAS_SCALE)
    guess = torch.nn.functional.pad(guess, (0, 1))
    terms = config.num_labels if config.problem_type == "multi_label_classification" else 1

    def fitted(rows: np.ndarray, pull: float, share: float, start: torch.Tensor | None = None) -> torch.Tensor:
        change = (torch.zeros_like(guess) if start is None else start - share * guess).requires_grad_()
        optimizer, own = (
            torch.optim.LBFGS([change], max_iter=40, history_size=10, line_search_fn="strong_wolfe"),
            inputs[rows],
        )

        @torch.enable_grad()
        def loss() -> torch.Tensor:
            optimizer.zero_grad()
            logits = with_label_offsets(own @ (share * guess + change).T, config)
            fit = classification_loss(logits, labels[rows], config) * len(rows) * terms
            (total := fit + pull / 2 * change.square().sum()).backward()
            return total

        optimizer.step(loss)
        return share * guess + change.detach()

    tried = np.arange(len(inputs))[:: len(inputs) // MOST_TRIED + 1]
    losses = dict.fromkeys(product(GUESS_SHARES[: 1 if is_regression else None], reversed(PULLS)), 0.0)
    if (folds := min(FOLDS, len(set(photos[tried])))) > 1:
        for kept, aside in GroupKFold(folds).split(tried, groups=photos[tried]):
            weight = None
            for share, pull in losses:
                weight = fitted(tried[kept], pull, share, None if pull == PULLS[-1] else weight)
                losses[share, pull] += float(
                    classification_loss(inputs[tried[aside]] @ weight.T, labels[tried[aside]], config)
                )
    share, pull = min(losses, key=losses.__getitem__)
    weight = fitted(np.arange(len(inputs)), pull, share) * spread
    return {"weight": weight[:, :-1], "bias": BIAS_SCALE * weight[:, -1] - weight[:, :-1] @ centre + level}
