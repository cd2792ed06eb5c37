"""Running the token-wise ops of a model on the real tokens of a padded batch."""

from .config import SkipPaddingConfig
from .graph_pass import SkipPaddingPass

__all__ = ["SkipPaddingConfig", "SkipPaddingPass"]
