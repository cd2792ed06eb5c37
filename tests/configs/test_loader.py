import subprocess
import sys

import composer.algorithms
import pytest
from hypothesis import given
from hypothesis import strategies as st

from composer_fx.algorithms import AwareSubstitution, FuseParallelLinears, ReplaceOp, StochasticResidual
from composer_fx.configs import RecipeError, load_algorithms, load_recipe
from composer_fx.configs.components import get_canonical_name, get_catalog
from composer_fx.configs.reading import read_file, resolve_references, to_yaml

from .conftest import BASE

CLEAN = """\
name: café
optimizer:
  name: decoupled_adamw
  lr: 0.001
algorithms:
  fuse_parallel_linears: {}
  stochastic_residual: {drop_rate: 0.1, drop_warmup: 0.5}
"""


def get_settings(algorithm):
    return algorithm.state_dict()["settings"]


@pytest.mark.parametrize(
    "encode_text",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("0.001", "1e-3").encode(),
        lambda text: text.replace("0.001", '"1E-3"').replace("0.1,", "'0.1',").replace("0.5", "'0.5'").encode(),
        lambda text: text.replace(": {}", ":").encode(),
        lambda text: text.replace(": {}", ": null").encode(),
        lambda text: text.replace(": {}", ": true").encode(),
        lambda text: text.replace("stochastic_residual", "StochasticResidual").encode(),
        lambda text: text.replace("decoupled_adamw", "DecoupledAdamW").encode(),
        lambda text: f"---\n{text}\n\n".encode(),
    ],
)
def test_encodings_and_spellings_load_as_the_same_recipe(write_recipe, encode_text):
    assert load_recipe(write_recipe(encode_text(BASE + CLEAN))).to_dict() == load_recipe(write_recipe(CLEAN)).to_dict()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algoritms={}", "algoritms: unknown key. Did you mean 'algorithms'?"),
        ("algorithms.stochastic_residul={}", "algorithms.stochastic_residul: .* Did you mean 'stochastic_residual'?"),
        ("algorithms.stochastic_residual.droprate=0.1", r"stochastic_residual.droprate: .* mean 'drop_rate'?"),
        ("algorithms.stochastic_residual.drop_rate=1.5", "^algorithms.stochastic_residual.drop_rate"),
        ("algorithms.stochastic_residual.drop_rate=yes", "drop_rate: should be a number"),
        ("algorithms.stochastic_residual.drop_rate=.nan", "drop_rate: should be a finite number"),
        ("algorithms.stochastic_residual.stochastic_method=blok", "stochastic_method: .* mean 'block'?"),
        ("algorithms.stochastic_residual=0.2", "algorithms.stochastic_residual: should hold options"),
        ("algorithms.stochastic_residual=null", "false to turn it off"),
        ("algorithms.aware_substitution.weights=in4", "^algorithms.aware_substitution.*mean 'int4'"),
        ("algorithms.gradient_clipping={clipping_type: norm}", "gradient_clipping.clipping_threshold: needs a value"),
        ("callbacks.speed_monitr={}", "Did you mean 'speed_monitor'?"),
        ("loggers.file.filenam=x", "loggers.file.filenam: .* mean 'filename'?"),
        ("optimizer.name=adamww", "optimizer.name: .* mean 'adamw'?"),
        ("optimizer.lr=-1", "optimizer: Invalid learning rate"),
        ("scheduler={name: linear_with_warmup, t_warmup: soon}", "scheduler.t_warmup: should be a time"),
        ("trainer.max_duration=10 steps", "trainer.max_duration: should be a time"),
        ("trainer.max_duration=0ba", "trainer.max_duration: should be above zero"),
        ("trainer.precison=fp32", "trainer.precison: .* mean 'precision'?"),
        ("trainer.precision=bf16", "trainer.precision: .* mean 'amp_bf16'?"),
        ("trainer.save_folder=x", "trainer.save_folder: .* set output_dir"),
        ("data.batchsize=2", "data.batchsize: .* mean 'batch_size'?"),
        ("data.batch_size=0", "data.batch_size: should be greater than or equal to 1, not 0"),
        ("data.path=???", "data.path: needs a value"),
        ("data.path=${nowhere}", "data.path: .*nowhere"),
        ("model=llama", "model: should be a section"),
        ("model.source=timm", "image models only"),
        ("model.lora={rank: 2}", "model.lora.rank: unknown key"),
        ("fsdp.reshard=1", "fsdp.reshard: unknown key.*reshard_after_forward"),
        ("name=../up", "name: should be a short directory name"),
        ("version=2", "version: this release reads recipes of version 1"),
        ("sweep.parameters.seed={low: 1, hihg: 2}", "sweep.parameters.seed.hihg: .* mean 'high'?"),
        ("sweep.parameters.optimizer.lr={low: 0.1, high: 0.2}", "a grid needs a step"),
        ("lr", "not of the form key=value"),
    ],
)
def test_invalid_value_error_names_its_key(write_recipe, override, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(write_recipe(""), [override])


def create_chained_variables(first_value, step):
    return f"variables:\n  a0: {first_value}\n" + "".join(f"  a{i + 1}: {step(i)}\n" for i in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "recipe.yaml, line 6, column 1: found duplicate key seed"),
        ("algorithms:\n\tema: {}\n", "recipe.yaml, line 6, .* tab"),
        ("algorithms: {ema: {}, EMA: {}}\n", "ema is listed twice"),
        ("seed: !!python/object/apply:os.getpid []\n", "recipe.yaml, line 5"),
        ("extends: recipe.yaml\n", "cycle"),
        ("extends: quikstart\n", "recipe.yaml: extends: .* mean 'quickstart'?"),
        ("# " + "x" * 300_000, "limit of 256,000 bytes"),
        ("variables: " + "[" * 50_000, "limit of 20 levels"),
        ("variables: &a [*a]\n", "limit of 5,000"),
        (create_chained_variables("&a0 [x]", lambda i: f"&a{i + 1} [*a{i}, *a{i}]"), "limit of 5,000 .* aliases"),
        (create_chained_variables("&a0 [x]", lambda i: f"&a{i + 1} [*a{i}]"), "limit of 20 levels"),
        (create_chained_variables("x", lambda i: f"${{.a{i}}}${{variables.a{i}}}"), "limit of 5,000 .* references"),
        ("variables: {a: '${.b}', b: '${.a}'}\n", "cycle"),
        ("seed: ${oc.select:x}\n", "seed: a reference is either"),
        ("name: café\n".encode("cp1252"), "line 1: not UTF-8"),
        (b"- a\n", "holds a list"),
        (b"", "task: needs a value"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_malformed_or_oversized_file_raises_error(write_recipe, text, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(write_recipe(text))


def test_layers_merge_across_spellings_and_references_follow_overrides(write_recipe):
    write_recipe(CLEAN + "variables: {rate: 0.3}\nscheduler: constant\n", "base/parent.yaml")
    write_recipe("extends: parent.yaml\nalgorithms: {FuseParallelLinears: false, ema: }\n", "base/middle.yaml", base="")
    child = write_recipe(
        "extends: base/middle.yaml\nalgorithms: {StochasticResidual: {drop_rate: '${variables.rate}'}}\n",
        "child.yaml",
        base="",
    )
    recipe = load_recipe(child, ["variables.rate=0.4", "algorithms.stochastic-residual=true", "optimizer.name=SGD"])
    assert recipe.algorithms == {"stochastic_residual": {"drop_rate": 0.4, "drop_warmup": 0.5}, "ema": {}}
    assert (recipe.name, recipe.optimizer) == ("child", {"name": "sgd", "lr": 0.001})
    for empty_value in ("{}", "null", "[]"):
        assert load_recipe(child, [f"algorithms={empty_value}"]).algorithms == {}


def test_load_algorithms_reads_only_its_section_of_a_foundry_recipe(write_recipe):
    recipe = write_recipe(
        """
variables: {rate: 0.25, data_local: "???"}
run_name: ${some.resolver:x}
callbacks: {hf_checkpointer: {}}
optimizer: {name: decoupled_lionw}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
  fuse_parallel_linears:
  stochastic_residual:
    drop_rate: ${variables.rate}
    exclude: [blocks.0]
  aware_substitution: {weights: int4}
  replace_op: {src_ops: torch.nn.functional.gelu, tgt_op: torch.nn.functional.relu}
""",
        base="",
    )
    algorithms = load_algorithms(recipe)
    plugin_classes = [FuseParallelLinears, StochasticResidual, AwareSubstitution, ReplaceOp]
    assert list(map(type, algorithms)) == [composer.algorithms.GradientClipping, *plugin_classes]
    assert get_settings(algorithms[2]) == get_settings(StochasticResidual(drop_rate=0.25, exclude=["blocks.0"]))


def test_load_algorithms_without_the_section(write_recipe):
    assert load_algorithms(write_recipe("")) == []
    with pytest.raises(RecipeError, match="Did you mean 'algorithms'"):
        load_algorithms(write_recipe("algorithm: {ema: {}}"))


@pytest.mark.parametrize("prefix", ["- ", "  mine:\n    "])
def test_hydra_target_syntax(write_recipe, prefix):
    indent = " " * len(prefix.split("\n")[-1])
    text = f"algorithms:\n{prefix}_target_: composer_fx.algorithms.StochasticResidual\n{indent}drop_rate: '0.3'\n"
    (algorithm,) = load_algorithms(write_recipe(text))
    assert get_settings(algorithm) == get_settings(StochasticResidual(drop_rate=0.3))


def test_component_names_match_llm_foundry():
    assert {"ema", "blur_pool", "low_precision_layer_norm", "stochastic_residual"} <= get_catalog("algorithms").keys()
    assert {"lr_monitor", "nan_monitor", "oom_observer", "speed_monitor"} <= get_catalog("callbacks").keys()
    assert {"wandb", "mlflow", "tensorboard", "cometml", "mosaicml"} <= get_catalog("loggers").keys()
    assert {"adamw", "sgd", "rmsprop", "decoupled_adamw", "decoupled_sgdw"} <= get_catalog("optimizer").keys()
    assert get_canonical_name("scheduler", "cosine_with_warmup") == "cosine_annealing_with_warmup"
    assert get_canonical_name("algorithms", "low_precision_layernorm") == "low_precision_layer_norm"


def test_logger_secret_is_not_serialized(write_recipe, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    recipe = load_recipe(
        write_recipe("loggers:\n  slack:\n    slack_logging_api_key: ${oc.env:TOKEN}\n")
    ).copy_with_absolute_paths()
    assert recipe.loggers["slack"]["slack_logging_api_key"] == "hunter2"
    assert "hunter2" not in recipe.to_yaml()
    assert load_recipe(write_recipe(recipe.to_yaml(), base="")).to_dict() == recipe.to_dict()


texts = st.text("ab${}\\:. '\"\né#1e-", max_size=8) | st.sampled_from(["1e-3", "null", "on", "${a}", "\\${a}"])


@given(st.dictionaries(st.sampled_from("abc"), texts | st.integers() | st.floats(-9, 9) | st.lists(texts, max_size=2)))
def test_yaml_round_trip(tmp_path_factory, values):
    file = tmp_path_factory.getbasetemp() / "written.yaml"
    file.write_text(to_yaml(values), encoding="utf-8")
    assert resolve_references(read_file(file)) == values


def test_importing_loads_neither_torch_nor_composer():
    code = "import sys, composer_fx.configs; print(sorted({'torch', 'composer'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
