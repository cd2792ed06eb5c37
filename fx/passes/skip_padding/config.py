"""The options of skipping padding."""

from dataclasses import dataclass

from ..config import PassConfig


@dataclass(frozen=True)
class SkipPaddingConfig(PassConfig):
    """In training, runs linears, norms and activations on the real tokens only. Loss and gradients stay the same.

    Args:
        mask_argument: The name of the model's argument, or of the key in its batch, that holds the padding mask, of
            shape (batch, length).
        padding_value: The value of that mask at padded positions. Use 1 for a mask that is True at them.

    Raises:
        ValueError: If `mask_argument` isn't a name, or `padding_value` isn't an integer.
    """

    mask_argument: str = "attention_mask"
    padding_value: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.mask_argument, str) or not self.mask_argument:
            raise ValueError(f"mask_argument must be the name of an argument, not {self.mask_argument!r}")
        if not isinstance(self.padding_value, int):
            raise ValueError(f"padding_value must be an integer, not {self.padding_value!r}")
