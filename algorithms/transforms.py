"""One Composer Algorithm per built-in pass. Each config class documents the arguments."""

from ..fx.passes.fusion import FusionConfig, FusionPass
from ..fx.passes.linear_cross_entropy import LinearCrossEntropyConfig, LinearCrossEntropyPass
from ..fx.passes.quantization import FakeQuantizeConfig, FakeQuantizePass
from ..fx.passes.replace import ReplaceOpConfig, ReplaceOpPass
from ..fx.passes.skip_padding import SkipPaddingConfig, SkipPaddingPass
from ..fx.passes.stochastic_depth import StochasticDepthConfig, StochasticDepthPass
from .base import TransformAlgorithm


class AwareSubstitution(FakeQuantizeConfig, TransformAlgorithm):
    """Quantization-aware training: fake-quantizes the tensors around a model's ops, in training and in evaluation."""

    pass_class = FakeQuantizePass


class FuseLinearCrossEntropy(LinearCrossEntropyConfig, TransformAlgorithm):
    """Computes an output head and its cross-entropy on labelled positions only, in chunks. Results stay the same."""

    pass_class = LinearCrossEntropyPass


class FuseParallelLinears(FusionConfig, TransformAlgorithm):
    """Runs linears that share an input, such as q, k and v, as one matmul. Parameters and results stay the same."""

    pass_class = FusionPass


class ReplaceOp(ReplaceOpConfig, TransformAlgorithm):
    """Calls `tgt_op` instead of each of `src_ops`."""

    pass_class = ReplaceOpPass


class SkipPadding(SkipPaddingConfig, TransformAlgorithm):
    """In training, runs linears, norms and activations on the real tokens only. Loss and gradients stay the same."""

    pass_class = SkipPaddingPass


class StochasticResidual(StochasticDepthConfig, TransformAlgorithm):
    """In training, drops each residual branch for a fraction of the samples, and skips their computation."""

    pass_class = StochasticDepthPass
