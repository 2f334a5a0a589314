"""The extractors' names in one place. No checkpoint carries this file."""

from .backbone import BackboneExtractor
from .extractor_base import DEFAULT_EXTRACTOR, EXTRACTORS, grid_boxes, load_extractor, register_extractor
from .pixels import PixelsExtractor

__all__ = ["DEFAULT_EXTRACTOR", "EXTRACTORS", "BackboneExtractor", "PixelsExtractor"]
__all__ += ["grid_boxes", "load_extractor", "register_extractor"]
