import copy
import io
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from composer_fx.fx.numerics import (
    Calibration,
    Quantizer,
    UncalibratedError,
    decode,
    decompose_cast,
    encode,
    parse_format,
    quantize,
)

from ..utils.ranks import run_ranks


def create_static_format(observer="minmax", name="int8", **options):
    return parse_format({"format": name, "observer": observer, **options}, "activation")


def calibrate_quantizer(fmt, *batches):
    quantizer = Quantizer(fmt, "site")
    for batch in batches:
        quantizer(batch, True)
        quantizer.commit()
    return quantizer


STATIC_FORMATS = [
    create_static_format(),
    create_static_format(granularity="channel"),
    create_static_format("percentile", symmetric=True),
    create_static_format("histogram"),
    create_static_format("histogram", "nvfp4"),
    create_static_format(name="fp8_e4m3"),
    parse_format("nvfp4", "activation"),
]
parametrize_static_formats = pytest.mark.parametrize("fmt", STATIC_FORMATS, ids=str)


@pytest.mark.parametrize(
    "fmt",
    [
        create_static_format(),
        create_static_format(granularity="channel"),
        create_static_format(name="nvfp4"),
        parse_format({"format": "int4", "observer": "minmax"}),
    ],
    ids=str,
)
def test_min_max_of_one_batch_matches_dynamic_scale(fmt):
    x = torch.randn(2, 5, 40)
    dynamic = {**fmt.to_spec(), "observer": "none"}
    assert torch.equal(calibrate_quantizer(fmt, x)(x, False), quantize(x, dynamic))


def test_range_is_running_extreme_or_moving_average():
    batches = torch.tensor([-1.0, 4.0]), torch.tensor([-3.0, 2.0])
    assert calibrate_quantizer(create_static_format(), *batches).min_max.tolist() == [3, 4]
    assert calibrate_quantizer(create_static_format(momentum=0.75), *batches).min_max.tolist() == [1.5, 3.5]


def test_percentiles():
    x = torch.arange(-300.0, 700.0)[torch.randperm(1000)]
    assert calibrate_quantizer(create_static_format("percentile", percentile=99), x).min_max.tolist() == [290, 689]
    assert calibrate_quantizer(
        create_static_format("percentile", percentile=99, symmetric=True), x
    ).min_max.tolist() == [689, 689]


def test_histogram_observer_minimizes_squared_error():
    x = torch.distributions.Laplace(0.0, 1.0).sample((20000,))

    def compute_mse(quantizer):
        return (quantizer(x, False) - x).square().mean()

    searched = [
        compute_mse(calibrate_quantizer(create_static_format(name="int4"), x.clamp(-limit, limit)))
        for limit in torch.linspace(1, 12, 45)
    ]
    assert (
        compute_mse(calibrate_quantizer(create_static_format("histogram", "int4"), x))
        < 1.03 * min(searched)
        < 0.6 * searched[-1]
    )


@parametrize_static_formats
def test_scale_changes_only_on_commit_after_training(fmt):
    x = torch.randn(4, 32)
    quantizer = Quantizer(fmt, "layers.0.input")
    with pytest.raises(UncalibratedError, match=r"layers\.0\.input"):
        quantizer.get_scales(x)
    quantizer = calibrate_quantizer(fmt, x)
    before = quantizer(x, False)
    assert torch.equal(decode(quantizer.encode(x)), before)
    quantizer(x * 9, False)
    quantizer(x * math.inf, True)
    quantizer(x[:0], True)
    quantizer.commit()
    quantizer(x * 9, True)
    assert torch.equal(quantizer(x, True), before)
    frozen = copy.deepcopy(quantizer)
    frozen.frozen = True
    quantizer.commit()
    frozen.commit()
    assert torch.equal(frozen(x, False), before)
    assert not torch.equal(quantizer(x, False), before)


@parametrize_static_formats
def test_tokens_are_independent_from_first_step(fmt):
    x = torch.randn(2, 5, 32)
    changed = x.clone()
    changed[1], changed[0, 3:] = 77, -55
    for quantizer in (Quantizer(fmt), calibrate_quantizer(fmt, x)):
        assert torch.equal(quantizer(x, True)[0, :3], quantizer(changed, True)[0, :3])


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(
    "fmt", [create_static_format("histogram"), create_static_format(momentum=0.5, rounding="stochastic")], ids=str
)
def test_activation_checkpointing_preserves_gradients_and_ranges(fmt, reentrant):
    def run_steps(wrap):
        torch.manual_seed(0)
        quantizer, x = Quantizer(fmt), torch.randn(4, 32, requires_grad=True)
        for step in range(1, 4):
            wrap(lambda x: quantizer(x, True).square(), x * step).sum().backward()
            quantizer.commit()
        return torch.cat([x.grad.flatten(), quantizer.min_max])

    assert torch.equal(run_steps(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), run_steps(lambda f, x: f(x)))


def test_static_scales_compile_once_they_are_calibrated():
    def run_steps(wrap):
        torch.manual_seed(0)
        quantizers, results = [Quantizer(fmt) for fmt in STATIC_FORMATS[1:4]], []
        forward = wrap(lambda x: torch.stack([quantizer(x, True) for quantizer in quantizers]))
        for step in range(1, 5):
            with torch.compiler.set_stance("fail_on_recompile" if step > 2 else "default"):
                results.append(forward(torch.randn(4, 32) * step))
            for quantizer in quantizers:
                quantizer.commit()
        return torch.stack(results)

    assert torch.equal(run_steps(lambda f: torch.compile(f, fullgraph=True, backend="eager")), run_steps(lambda f: f))


def test_meta_tensor_does_not_move_range_to_meta_device():
    quantizer = calibrate_quantizer(create_static_format(), torch.randn(9))
    assert quantizer(torch.empty(3, device="meta"), True).is_meta
    assert not quantizer.min_max.is_meta


def test_evaluation_rounds_to_nearest_and_errors_are_recorded_on_request():
    x, quantizer = torch.randn(4, 32), Quantizer(parse_format({"format": "mxfp4", "rounding": "stochastic"}))
    assert not torch.equal(quantizer(x, True), quantize(x, "mxfp4"))
    assert quantizer.error is None
    quantizer.record_error = True
    assert torch.equal(quantizer(x, False), quantize(x, "mxfp4"))
    assert quantizer.error == pytest.approx(float((quantize(x, "mxfp4") - x).norm() / x.norm()))


def test_state_loads_as_plain_data_before_any_site_exists():
    x, saved, file = torch.randn(4, 32), Calibration(), io.BytesIO()
    for scale in (1, 3):
        saved.commit()
        for fmt in STATIC_FORMATS:
            saved.get_quantizer(str(fmt), fmt)(x * scale, True)
    torch.save(saved.state_dict(), file)
    loaded = Calibration()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for calibration in (saved, loaded):
        calibration.commit()
    for fmt in STATIC_FORMATS:
        assert torch.equal(loaded.get_quantizer(str(fmt), fmt)(x, False), saved[str(fmt)](x, False))
    with pytest.raises(ValueError, match="later release"):
        loaded.load_state_dict({"version": 99})


def calibrate_rank(rank):
    calibration, x = Calibration(), torch.tensor([[-1.0, 2.0]])
    calibration.get_quantizer("both", create_static_format())(x * (1 + rank), True)
    calibration.get_quantizer(f"only {rank}", create_static_format(granularity="channel"))(x, True)
    calibration.commit()
    if rank == 0:
        calibration["only 1"](x * 5, True)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        calibration.commit()
    assert [call.args[0].numel() for call in all_reduce.call_args_list] == [1, 10]
    calibration.freeze()
    calibration["both"](x * 9, True)
    if rank == 1:
        calibration.get_quantizer("late", create_static_format())(x, True)
    calibration.commit()
    return {name: quantizer.min_max.flatten().tolist() for name, quantizer in calibration.items()}


def test_ranks_synchronize_ranges_of_different_sites(tmp_path):
    expected = {"both": [2, 4], "only 0": [1, 0, 0, 2], "only 1": [5, 0, 0, 10], "late": [1, 2]}
    assert run_ranks(calibrate_rank, tmp_path) == [expected, expected]


@parametrize_static_formats
def test_site_without_range_evaluates_as_in_first_training_step(fmt):
    x, quantizer = torch.randn(2, 5, 32), Quantizer(fmt)
    actual = quantizer(x, False)
    assert torch.equal(actual, Quantizer(fmt)(x, True))
    assert torch.equal(actual[1, 2], quantizer(x[1, 2], False))
    assert torch.equal(actual, decode(quantizer.encode(x)))
    assert torch.equal(actual, decompose_cast(quantizer, x, -1))
    assert quantizer.uses_dynamic_fallback
    quantizer(x, True)
    assert not quantizer.uses_dynamic_fallback


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("spec", ["int8", "int4", {"format": "int4", "symmetric": False}, "mxfp4", "nvfp4", "q4_1"])
def test_stored_scales_replace_dynamic_scales_and_are_saved(spec, axis, monkeypatch):
    weight, fmt, saved, loaded = torch.randn(70, 64), parse_format(spec), Calibration(), Calibration()
    scales = saved.get_quantizer("weight", fmt).stored_scales = encode(weight / 3, fmt, axis).scales
    expected = decode(encode(weight, fmt, axis, scales=scales))
    assert expected.abs().max() < weight.abs().max() * 0.7
    torch.save(saved.state_dict(), file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    monkeypatch.setattr("composer_fx.fx.numerics.scratch.CHUNK_SIZE_PER_THREAD", 500)
    quantizer = loaded["weight"]
    for actual in (
        quantizer(weight, True, axis),
        quantizer(weight, False, axis),
        decompose_cast(quantizer, weight, axis),
    ):
        assert torch.equal(actual, expected)


def test_source_dtype_gives_codes_of_half_precision_weight():
    weight, quantizer = torch.randn(16, 64, requires_grad=True), Quantizer(parse_format("int4"))
    quantizer.source_dtype = torch.bfloat16
    encoded, result = quantizer.encode(weight), quantizer(weight, False)
    assert torch.equal(encoded.codes, encode(weight.bfloat16(), quantizer.fmt).codes)
    assert torch.equal(result, decode(encoded)) and torch.equal(result, decompose_cast(quantizer, weight, -1))
    assert torch.equal(torch.autograd.grad(result.sum(), weight)[0], torch.ones_like(weight))
