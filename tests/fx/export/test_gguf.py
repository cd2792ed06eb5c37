"""GGUF export, compared with the `gguf` package and with llama.cpp's programs where they are on PATH."""

import json
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tokenizers import Regex, normalizers, pre_tokenizers

from composer_fx import fx
from composer_fx.cli.training.tokenizer import load_tokenizer
from composer_fx.configs.schema import Model
from composer_fx.fx.export import ExportError
from composer_fx.fx.export.gguf.vocabulary import PRE_TOKENIZERS
from composer_fx.fx.functions import get_quantized_weights
from composer_fx.fx.numerics import Scales, decode, encode, parse_format

from .helpers import compute_relative_error

requires_llama_cpp = pytest.mark.skipif(shutil.which("llama-debug") is None, reason="llama.cpp is not on PATH")

VOCAB_SIZE = 640
PROMPT = "The assignment statement evaluates the expression list, and assigns the resulting object to each target."
TEXT = f"{PROMPT}  It's 12345 o'CLOCK!\n\n\tcaf\u00e9 \u65e5\u672c \U0001f642 camelCase/x   y<think> the end</s>"
CHAT_TEMPLATE = "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
INPUTS = {"input_ids": torch.arange(3, 27).reshape(2, 12)}
ALTERNATING_LAYERS = ["sliding_attention", "full_attention"]
MODELS = {
    "llama": ("Llama", {}),
    "mistral": ("Mistral", {"head_dim": 32}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "gemma3": (
        "Gemma3",
        {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 5, "layer_types": ALTERNATING_LAYERS},
    ),
}


def train_tokenizer(backend, **options):
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False, **options)
    backend.train_from_iterator([*topics["assignment"].splitlines(), *[TEXT] * 9], trainer)
    return backend


def wrap_tokenizer(backend, adds_bos=False):
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.add_tokens(["<think>"])
    return tokenizer


@cache
def create_byte_level_tokenizer(name="qwen2"):
    patterns, ignore_merges = next(key for key, value in PRE_TOKENIZERS.items() if value == name)
    uses_regex = name in ("gpt-2", "smollm")
    steps = [pre_tokenizers.Digits(True)] * (name == "smollm")
    steps += [] if uses_regex else [pre_tokenizers.Split(Regex(patterns[0]), "isolated")]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)  # merges may cross the splits
    train_tokenizer(backend, vocab_size=600, max_token_length=5, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=uses_regex)])
    return wrap_tokenizer(backend, adds_bos=ignore_merges)


def create_sentencepiece_tokenizer(has_prefix):
    """Builds a tokenizer as transformers converts a SentencePiece model: every split of a token is a merge."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    trained = train_tokenizer(backend, vocab_size=360, limit_alphabet=60).get_vocab()
    tokens = [*sorted(trained, key=trained.get), *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    splits = [(token[:index], token[index:]) for token in tokens[3:-256] for index in range(1, len(token))]
    merges = [pair for pair in splits if set(pair) <= vocabulary.keys()]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    steps = [normalizers.Prepend("\u2581")] * has_prefix
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "\u2581")])
    tokenizer = wrap_tokenizer(backend, adds_bos=True)
    tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    return tokenizer


def create_config(name="llama", **options):
    family, family_options = MODELS[name]
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": VOCAB_SIZE, "max_position_embeddings": 256}
    config_class = getattr(transformers, "Gemma3TextConfig" if name == "gemma3" else f"{family}Config")
    return config_class(**sizes | family_options | options)


def randomize_parameters(model):
    """Makes the attention, the norms and the biases all affect the logits."""
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.ndim > 1 else 0.2)
    return model.eval()


def create_model(name="llama", **options):
    torch.manual_seed(0)
    return randomize_parameters(getattr(transformers, f"{MODELS[name][0]}ForCausalLM")(create_config(name, **options)))


def export_model(model, directory, tokenizer=None, **options):
    tokenizer = tokenizer or create_byte_level_tokenizer()
    return fx.export_gguf(model, INPUTS, directory / "model.gguf", tokenizer=tokenizer, **options)


def read_tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def dequantize_tensor(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def compute_llama_cpp_error(model, path):
    """Returns the relative error of llama.cpp's logits for the last token of PROMPT."""
    command = ["llama-debug", "-m", path, "-p", PROMPT, "-t", "1", "-c", "256", "--no-warmup", "--save-logits"]
    subprocess.run([*command, "--logits-output-dir", path.parent], check=True, capture_output=True, timeout=120)
    actual = torch.from_numpy(np.fromfile(path.with_name("llamacpp-model.bin"), np.float32))
    input_ids = create_byte_level_tokenizer()(PROMPT, return_tensors="pt")["input_ids"]
    return compute_relative_error(actual, model(input_ids=input_ids).logits[0, -1].float())


@requires_llama_cpp
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in MODELS),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_theta": 300.0}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 2.0}),
        (
            "llama",
            {
                "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
                | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
            },
        ),
    ],
)
def test_llama_cpp_matches_the_float_logits(tmp_path, name, options):
    model = create_model(name, **options)
    assert compute_llama_cpp_error(model, export_model(model, tmp_path)) < 3e-3  # its KV cache is float16


@requires_llama_cpp
def test_multimodal_gemma3_exports_its_text_model(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=create_config("gemma3").to_dict(), vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    model = randomize_parameters(transformers.Gemma3ForConditionalGeneration(config))
    with pytest.warns(UserWarning, match="only the text model"):
        path = export_model(model, tmp_path)
    assert compute_llama_cpp_error(model, path) < 3e-3


@requires_llama_cpp
@pytest.mark.parametrize(("name", "weights"), list(zip(MODELS, ["q4_0", "mxfp4", "q4_1", "q8_0", "q4_0"], strict=True)))
def test_llama_cpp_matches_the_quantized_logits(tmp_path, name, weights):
    model = fx.apply_aware_substitution(fx.fuse_parallel_linears(create_model(name)), weights)
    assert compute_llama_cpp_error(model, export_model(model, tmp_path)) < 0.04  # it rounds activations to 8 bits


@requires_llama_cpp
@pytest.mark.parametrize("name", [*PRE_TOKENIZERS.values(), "bytes", "sentencepiece", "sentencepiece without a prefix"])
def test_llama_cpp_matches_the_tokenizer(tmp_path, name):
    if name == "bytes":
        tokenizer = load_tokenizer(Model(name="llama", tokenizer="bytes"))
    elif name.startswith("sentencepiece"):
        tokenizer = create_sentencepiece_tokenizer(has_prefix=name == "sentencepiece")
    else:
        tokenizer = create_byte_level_tokenizer(name)
    path = export_model(create_model(num_hidden_layers=1), tmp_path, tokenizer)
    command = ["llama-tokenize", "-m", path, "-p", TEXT, "--ids", "--log-disable"]
    output = subprocess.run(command, check=True, capture_output=True, timeout=120).stdout
    assert json.loads(output) == tokenizer(TEXT)["input_ids"]


@pytest.mark.parametrize("weights", ["q4_0", "q4_1", "q8_0", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_file_holds_the_trained_values(tmp_path, weights, dtype):
    model = create_model("qwen3", num_hidden_layers=1).to(dtype)
    fx.apply_aware_substitution(model, weights, "q8_0", target="llama.cpp")
    tensors = read_tensors(export_model(model, tmp_path))
    stored = tensors["blk.0.ffn_down.weight"]
    expected = decode(encode(model.model.layers[0].mlp.down_proj.weight, parse_format(weights)))
    assert stored.tensor_type.name == weights.upper() and torch.equal(dequantize_tensor(stored).to(dtype), expected)
    assert tensors["token_embd.weight"].tensor_type.name == "Q8_0" and "output.weight" not in tensors


def test_stored_scales_are_written(tmp_path):
    model = fx.apply_aware_substitution(create_model(num_hidden_layers=1), "q4_0")
    model(**INPUTS)
    weight = next(weight for weight in get_quantized_weights(model) if "down_proj" in weight.parameter_name)
    weight.quantizer.stored_scales = Scales(torch.full((64, 3), 0.03125))
    actual = dequantize_tensor(read_tensors(export_model(model, tmp_path))["blk.0.ffn_down.weight"])
    assert torch.equal(actual, (weight.parameter.detach() * 32).round().clamp(-8, 7) / 32)


@pytest.mark.parametrize(
    ("rules", "embedding_format", "expected"),
    [
        ([], "none", ["BF16"]),
        ([{"modules": "lm_head", "weight": "q8_0"}], "auto", ["Q8_0"]),
        ([{"modules": "lm_head", "weight": "q4_0"}], "auto", ["Q8_0", "Q4_0"]),
        ([{"modules": "lm_head", "weight": "q4_0"}, {"ops": "embedding", "weight": "q4_0"}], "auto", ["Q4_0"]),
    ],
)
def test_tied_head_is_stored_only_if_it_differs(tmp_path, rules, embedding_format, expected):
    model = create_model("gemma3").bfloat16()
    model.lm_head.weight.data[0, 0] = 1e-20  # float16 can't hold it
    fx.apply_aware_substitution(model, "q4_0", rules=rules)
    tensors = read_tensors(export_model(model, tmp_path, embedding_format=embedding_format))
    names = [name for name in ("token_embd.weight", "output.weight") if name in tensors]
    assert [tensors[name].tensor_type.name for name in names] == expected


def test_lora_adapters_are_merged_before_quantization(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = fx.apply_aware_substitution(peft.get_peft_model(create_model(num_hidden_layers=1), config), "q4_0")
    layer = model.base_model.model.model.layers[0].self_attn.v_proj
    expected = decode(encode(layer.weight + layer.get_delta_weight("default"), parse_format("q4_0")))
    actual = dequantize_tensor(read_tensors(export_model(model, tmp_path))["blk.0.attn_v.weight"])
    assert torch.equal(actual, expected)


def test_metadata_has_the_chat_template_and_the_usable_context(tmp_path):
    fields = gguf.GGUFReader(export_model(create_model("mistral", sliding_window=48), tmp_path)).fields
    assert fields["tokenizer.chat_template"].contents() == CHAT_TEMPLATE
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 2
    assert fields["llama.context_length"].contents() == 48


@pytest.mark.parametrize(
    ("name", "options", "settings", "message"),
    [
        ("llama", {}, {"weights": "int4"}, "q_proj.weight is quantized to int4"),
        ("llama", {}, {"weights": "nvfp4"}, "quantized to nvfp4"),
        ("llama", {}, {"weights": "q4_0", "activations": "int8"}, "input is quantized to int8"),
        ("llama", {}, {"rules": [{"ops": "rms_norm", "weight": "q8_0"}]}, "norms and biases"),
        ("llama", {"intermediate_size": 48}, {"weights": "q4_0"}, "down_proj.weight has 48 input features"),
        ("llama", {"hidden_act": "relu"}, None, "hidden_act='silu', not 'relu'"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, None, "rope_type='dynamic'"),
        ("llama", {"vocab_size": 100}, None, "the tokenizer has 600 tokens"),
        ("qwen3", {"attention_bias": True}, None, "no tensor for the parameter .*o_proj.bias"),
        ("gemma3", {"layer_types": ALTERNATING_LAYERS[::-1]}, None, "layer_types="),
    ],
)
def test_unsupported_setting_is_refused_by_name(tmp_path, name, options, settings, message):
    model = create_model(name, **options)
    with pytest.raises(ExportError, match=message):
        export_model(fx.apply_aware_substitution(model, **settings) if settings else model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_unsupported_architecture_is_refused_by_name(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=VOCAB_SIZE))
    with pytest.raises(ExportError, match=r"GPT2LMHeadModel.*LlamaForCausalLM"):
        export_model(model, tmp_path)


def test_target_refuses_an_unsupported_config_before_training():
    model = create_model(rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(fx.TransformError, match="rope_type='dynamic'"):
        fx.apply_aware_substitution(model, "q4_0", target="llama.cpp")(**INPUTS)


def test_documented_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/gguf.md").read_text(), re.DOTALL)
    exec(code, {"model": create_model(num_hidden_layers=1), "tokenizer": create_byte_level_tokenizer()})
    assert read_tensors("model.gguf")["blk.0.attn_q.weight"].tensor_type.name == "Q4_0"


def test_unsupported_tokenizer_is_refused_by_name(tmp_path):
    backend = tokenizers.Tokenizer.from_str(create_byte_level_tokenizer().backend_tokenizer.to_str())
    backend.normalizer = normalizers.Lowercase()
    with pytest.raises(ExportError, match="Lowercase"):
        export_model(create_model(), tmp_path, wrap_tokenizer(backend))


def test_hook_that_changes_the_logits_is_refused(tmp_path):
    model = create_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * 2)
    with pytest.raises(ExportError, match="differ from those of a standard LlamaForCausalLM"):
        export_model(model, tmp_path)


def test_only_a_previous_export_is_replaced(tmp_path):
    export_model(create_model("gemma3"), tmp_path)
    path = export_model(create_model(num_hidden_layers=1), tmp_path)
    assert "blk.1.attn_q.weight" not in read_tensors(path)
    path.write_bytes(b"GGUF from another program")
    with pytest.raises(ExportError, match="didn't export it"):
        export_model(create_model(), tmp_path)
    assert path.read_bytes() == b"GGUF from another program"


@pytest.mark.parametrize(("target", "expected_type"), [("llama.cpp", "Q8_0"), (None, "F32")])
def test_embedding_is_stored_as_it_was_evaluated(tmp_path, target, expected_type):
    model = fx.apply_aware_substitution(create_model(tie_word_embeddings=True), "q4_0", target=target).eval()
    token_ids = torch.arange(model.config.vocab_size).view(2, -1)
    fx.calibrate_model(model, [{"input_ids": token_ids[:, :32]}])
    tensors = read_tensors(export_model(model, tmp_path))
    assert "output.weight" not in tensors and tensors["token_embd.weight"].tensor_type.name == expected_type
    assert torch.equal(dequantize_tensor(tensors["token_embd.weight"]), model.model.embed_tokens(token_ids.flatten()))
