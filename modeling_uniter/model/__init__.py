"""The network. These files travel inside checkpoints, so they import only torch, transformers and siblings."""

from . import binding, grounding, linear_path  # noqa: F401  # their additions are known once they are imported
