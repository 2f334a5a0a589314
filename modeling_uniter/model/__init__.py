# An addition is known once its file is imported.
from .binding import Binding
from .grounding import Grounding
from .linear_path import LinearPath

__all__ = ["Binding", "Grounding", "LinearPath"]
