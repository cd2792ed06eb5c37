"""A custom number format: ternary weights with a mean-magnitude scale, as in BitNet b1.58 (Ma et al., 2024).

Importing this file registers the name `ternary`. To use it in a recipe:

    imports: [examples/custom_format.py]
    algorithms:
      aware_substitution: {weights: ternary}
"""

from typing import Any

import torch

from composer_fx import fx


class AbsMeanScaling(fx.ScalingRule):
    """The scale is the mean magnitude of the values that share it."""

    def choose_qparams(self, ops: fx.OpsBackend, values: Any, dims: tuple[int, ...], element: Any) -> fx.Scales:
        """Computes the scale with `ops`, so that the same code trains and exports."""
        return fx.Scales(ops.clip(ops.mean(ops.abs(values), dims), low=1e-5))


@fx.register_format("ternary")
def create_ternary_format(options: fx.FormatOptions, role: str) -> fx.Format:
    """Returns the format with elements -1, 0 and 1, and one scale per row or, with `per_tensor: true`, per tensor."""
    granularity = "tensor" if options.get("per_tensor", False) else "row"
    return fx.Format(fx.Integer(2, narrow=True), AbsMeanScaling(), granularity)


if __name__ == "__main__":
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
    fx.apply_aware_substitution(model, weights="ternary")
    model(torch.randn(8, 16)).square().mean().backward()
    print(fx.report(model))
