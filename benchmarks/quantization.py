"""Time and peak memory of a quantization-aware training step, as multiples of the unquantized step.

    python -m benchmarks.quantization [--models llama vit] [--formats mxfp4] [--libraries composer-fx torchao]

Every library quantizes the inputs and weights of the same layers.
Memory is the most that the step's tensors hold at once.
torchao 0.18, dmx-compressor and Brevitas are measured where they can be imported: torchao needs the newest stack, and
dmx-compressor transformers 4.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn

from composer_fx import fx

from .plots import save_ratios
from .timing import measure_peak_bytes, measure_time_ratios, parse_arguments, print_table
from .workloads import GPU_MODELS, Workload, build_llama, build_on_device, build_resnet, build_vit

FORMATS = {  # weights, activations
    "int4/int8": ("int4", "int8"),
    "int8": ("int8", "int8"),
    "mxfp8": ("mxfp8_e4m3", "mxfp8_e4m3"),
    "mxfp4": ("mxfp4", "mxfp4"),
}


MODELS = {
    "llama": partial(build_llama, 576, 3, 4, 128),
    "llama-narrow": partial(build_llama, 192, 6, 8, 128),
    "llama-wide": partial(build_llama, 1536, 1, 2, 128),
    "vit": partial(build_vit, 384, 3, 4, 224),
    "resnet18": partial(build_resnet, "resnet18", 16, 96),
}


def is_body_linear(module: nn.Module, path: str) -> bool:
    return isinstance(module, nn.Linear) and path not in ("lm_head", "classifier", "head")


def is_convolutional(model: nn.Module) -> bool:
    return sum(isinstance(module, nn.Conv2d) for module in model.modules()) > 1


def swap_linears(model: nn.Module, convert_linear: Callable[[nn.Linear], nn.Module]) -> nn.Module:
    for path, module in list(model.named_modules()):
        if is_body_linear(module, path):
            model.set_submodule(path, convert_linear(module))
    return model


def apply_composer_fx(model: nn.Module, formats: str, _inputs: Tensor) -> nn.Module:
    weights, activations = FORMATS[formats]
    body = [path for path, module in model.named_modules() if is_body_linear(module, path)]
    include = None if is_convolutional(model) else body
    return fx.apply_aware_substitution(model, weights=weights, activations=activations, include=include)


def apply_torchao(model: nn.Module, formats: str, inputs: Tensor) -> nn.Module | None:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.qat import MXFakeQuantizeConfig, MXFakeQuantizedLinear
    from torchao.quantization import quantize_
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig
    from torchao.testing.pt2e._xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config

    if is_convolutional(model):  # `quantize_` doesn't reach convolutions, and this flow has only int8
        if formats != "int8":
            return None
        quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True, is_qat=True))
        return prepare_qat_pt2e(torch.export.export(model, (inputs,)).module(), quantizer)
    if formats.startswith("mx"):
        dtype = torch.float8_e4m3fn if formats == "mxfp8" else torch.float4_e2m1fn_x2
        weights = activations = MXFakeQuantizeConfig(dtype, scaling_mode=ScaleCalculationMode.FLOOR)
    else:
        activations = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
        per_channel = IntxFakeQuantizeConfig(torch.int8, "per_channel")
        weights = per_channel if formats == "int8" else IntxFakeQuantizeConfig(torch.int4, group_size=32)
    quantize_(model, QATConfig(activation_config=activations, weight_config=weights, step="prepare"), is_body_linear)
    for module in model.modules():
        if isinstance(module, MXFakeQuantizedLinear):
            module.register_forward_pre_hook(prepare_torchao_input)
            module.register_forward_hook(make_gradient_contiguous)
    return model


def prepare_torchao_input(_module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Its MX layer fails on strided tensors, and on an input that autocast would convert."""
    (x,) = inputs
    return (x.bfloat16() if torch.is_autocast_enabled(x.device.type) else x).contiguous()


def make_gradient_contiguous(_module: nn.Module, _inputs: object, output: Tensor) -> None:
    if output.requires_grad:
        output.register_hook(Tensor.contiguous)


def apply_dmx(model: nn.Module, formats: str, _inputs: Tensor) -> nn.Module | None:
    if not formats.startswith("mx") or is_convolutional(model):
        return None
    from transformers.models.llama import modeling_llama

    with mock.patch.dict(vars(modeling_llama)):  # the import gives every Llama a rotary op that has no gradient
        from dmx import compressor

    fmt = compressor.format.MXFP8_E4M3K32 if formats == "mxfp8" else compressor.format.MXFP4_E2M1K32

    def convert_linear(linear: nn.Linear) -> nn.Module:
        aware = compressor.nn.Linear.from_raw(linear)
        aware.configure({"input_formats": [fmt], "weight_format": fmt})
        return aware

    return swap_linears(model, convert_linear)


def apply_brevitas(model: nn.Module, formats: str, _inputs: Tensor) -> nn.Module | None:
    if formats != "mxfp8" or is_convolutional(model):
        return None
    from brevitas.nn import QuantLinear
    from brevitas.quant.mx_quant_ocp import MXFloat8e4m3Act, MXFloat8e4m3Weight

    def convert_linear(linear: nn.Linear) -> nn.Module:
        sizes = linear.in_features, linear.out_features, linear.bias is not None
        aware = QuantLinear(*sizes, weight_quant=MXFloat8e4m3Weight, input_quant=MXFloat8e4m3Act, input_group_dim=-1)
        aware.weight.data, aware.bias = linear.weight.data, linear.bias
        return aware

    return swap_linears(model, convert_linear)


LIBRARIES = {"composer-fx": apply_composer_fx, "torchao": apply_torchao, "dmx": apply_dmx, "brevitas": apply_brevitas}


def compare_variants(
    workload: Workload, formats: str, libraries: list[str], rounds: int
) -> tuple[list[str], dict[str, float]]:
    steps = {"plain": partial(workload.step, workload.model)}
    for library in libraries:
        try:
            model = LIBRARIES[library](copy.deepcopy(workload.model), formats, workload.inputs)
        except ImportError as error:
            print(f"{library} is left out: {error}", file=sys.stderr)
            continue
        if model is not None:
            steps[library] = partial(workload.step, model)
    memory = {name: measure_peak_bytes(step) / 2**20 for name, step in steps.items()}
    base, times = measure_time_ratios(steps, rounds)
    cells = {name: f"{times[name]:.2f}, {memory[name]:.0f} MiB" for name in steps}
    plain = f"{base * 1000:.0f} ms, {memory['plain']:.0f} MiB"
    return [plain, *(cells.get(library, "") for library in libraries)], times


def main() -> None:
    arguments = parse_arguments(
        __doc__, rounds=11, on_gpu={"models": GPU_MODELS}, models=MODELS, formats=FORMATS, libraries=LIBRARIES
    )
    results = {
        (name, formats): compare_variants(
            build_on_device(arguments.device, build_workload), formats, list(arguments.libraries), arguments.rounds
        )
        for name, build_workload in arguments.models.items()
        for formats in arguments.formats
    }
    rows = [[*case, *cells] for case, (cells, _) in results.items()]
    print_table(rows, ["model", "formats", "unquantized", *arguments.libraries])
    series = {library: [times.get(library) for _, times in results.values()] for library in arguments.libraries}
    save_ratios("quantization", [", ".join(case) for case in results], series, "time over the unquantized step's")


if __name__ == "__main__":
    main()
