"""Tiny models of real architectures, with the numbers of sites that their designs imply."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

VOCAB_SIZE, LABELS, WIDTH, DEPTH = 96, 5, 32, 2


@dataclass(frozen=True)
class Architecture:
    task: str  # causal, classify, seq2seq, image (all transformers), torchvision or timm
    name: str
    residuals: int
    groups: int  # of parallel linears
    options: dict = field(default_factory=dict)
    side: int = 32

    def build_model(self, **overrides):
        torch.manual_seed(0)
        options = {**self.options, **overrides}
        model = (
            self._build_vision_model(options)
            if self.task in ("torchvision", "timm")
            else self._build_transformers_model(options)
        )
        with torch.no_grad():  # zeros in a head or a layer scale would hide errors
            for parameter in model.parameters():
                if parameter.abs().max() < 1e-4:
                    parameter.normal_(std=0.1)
        return model.train()

    def _build_vision_model(self, options):
        if self.task == "timm":
            import timm

            return timm.create_model(self.name, num_classes=LABELS, **options)
        import torchvision

        build = options.pop("build", None) or (lambda models, **kwargs: getattr(models, self.name)(**kwargs))
        return build(torchvision.models, num_classes=LABELS, **options)

    def _build_transformers_model(self, options):
        import transformers

        attention = {"attn_implementation": options.pop("attention")} if "attention" in options else {}
        dropout = options.pop("all_dropout", 0.0)
        if self.task != "image":
            options = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **options}
        if self.task in ("classify", "image"):
            options["num_labels"] = LABELS
        config = transformers.AutoConfig.for_model(self.name, **options)
        for key, value in list(vars(config).items()):
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0 if "layerdrop" in key or "path" in key else dropout)
        heads = {
            "causal": "CausalLM",
            "classify": "SequenceClassification",
            "seq2seq": "Seq2SeqLM",
            "image": "ImageClassification",
        }
        return getattr(transformers, f"AutoModelFor{heads[self.task]}").from_config(config, **attention)

    def make_batch(self, size=4, length=10, padded=True):
        labels = torch.randint(LABELS, (size,))
        if self.task in ("image", "torchvision", "timm"):
            return {"pixel_values": torch.randn(size, 3, self.side, self.side), "labels": labels}
        ids = torch.randint(3, VOCAB_SIZE, (size, length))
        lengths = length - torch.arange(size) % max(1, length // 2) * padded
        mask = (torch.arange(length) < lengths[:, None]).long()
        labels = labels if self.task == "classify" else torch.where(mask.bool(), ids, -100)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    def get_inputs(self, batch):
        """As `fx.capture` takes them."""
        return (batch["pixel_values"],) if self.task in ("torchvision", "timm") else batch

    def compute_logits(self, model, batch):
        return model(batch["pixel_values"]) if self.task in ("torchvision", "timm") else model(**batch).logits

    def compute_loss(self, model, batch):
        if self.task in ("torchvision", "timm"):
            return F.cross_entropy(self.compute_logits(model, batch), batch["labels"])
        return model(**batch).loss


def _build_small_resnet(models, **kwargs):
    return models.ResNet(models.resnet.BasicBlock, [2, 1, 1, 1], **kwargs)


def _build_small_convnext(models, **kwargs):
    stage = models.convnext.CNBlockConfig
    return models.ConvNeXt([stage(16, 32, 2), stage(32, None, 1)], **kwargs)


LAYERS = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 4, "intermediate_size": 48}
GROUPED = {**LAYERS, "num_key_value_heads": 2}
PATCHES = {**LAYERS, "image_size": 32, "patch_size": 8}
BART = {"d_model": WIDTH, "decoder_start_token_id": 1} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", DEPTH), ("attention_heads", 4), ("ffn_dim", 48))
}
T5 = {"d_model": WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": DEPTH, "num_heads": 4, "decoder_start_token_id": 1}
MOBILE = [[1, 8, 1, 1], [3, 16, 2, 2], [3, 24, 3, 2]]
TORCH_VIT = {"image_size": 32, "patch_size": 8, "num_layers": DEPTH, "num_heads": 4, "hidden_dim": WIDTH, "mlp_dim": 48}

# A layer has a residual for attention and one for its MLP, or a single one where the two run in parallel. Separate
# q, k and v are one group, and a gated MLP another. A decoder adds cross-attention: a residual, and a group of k and v.
ZOO = {
    "llama": Architecture("causal", "llama", 2 * DEPTH, 2 * DEPTH, GROUPED),
    "mistral": Architecture("causal", "mistral", 2 * DEPTH, 2 * DEPTH, {**GROUPED, "sliding_window": 6}),
    "qwen2": Architecture("causal", "qwen2", 2 * DEPTH, 2 * DEPTH, GROUPED),
    "gemma2": Architecture("causal", "gemma2", 2 * DEPTH, 2 * DEPTH, {**GROUPED, "head_dim": 8}),
    "mixtral": Architecture("causal", "mixtral", 2 * DEPTH, DEPTH, {**GROUPED, "num_local_experts": 3}),
    "phi": Architecture("causal", "phi", DEPTH, DEPTH, LAYERS),
    "gpt2": Architecture("causal", "gpt2", 2 * DEPTH, 0, {"n_embd": WIDTH, "n_layer": DEPTH, "n_head": 4}),
    "gpt_neox": Architecture("causal", "gpt_neox", DEPTH, 0, LAYERS),
    "opt": Architecture("causal", "opt", 2 * DEPTH, DEPTH, {**LAYERS, "ffn_dim": 48, "word_embed_proj_dim": WIDTH}),
    "bloom": Architecture("causal", "bloom", 2 * DEPTH, 0, {"hidden_size": WIDTH, "n_layer": DEPTH, "n_head": 4}),
    "bert": Architecture("classify", "bert", 2 * DEPTH, DEPTH, LAYERS),
    "roberta": Architecture("classify", "roberta", 2 * DEPTH, DEPTH, LAYERS),
    "distilbert": Architecture(
        "classify", "distilbert", 2 * DEPTH, DEPTH, {"dim": WIDTH, "n_layers": DEPTH, "n_heads": 4, "hidden_dim": 48}
    ),
    "deberta-v2": Architecture("classify", "deberta-v2", 2 * DEPTH, DEPTH, {**LAYERS, "pooler_hidden_size": WIDTH}),
    "t5": Architecture("seq2seq", "t5", 5 * DEPTH, 3 * DEPTH, T5),
    "bart": Architecture("seq2seq", "bart", 5 * DEPTH, 3 * DEPTH, BART),
    "vit": Architecture("image", "vit", 2 * DEPTH, DEPTH, PATCHES),
    "dinov2": Architecture("image", "dinov2", 2 * DEPTH, DEPTH, PATCHES),
    "hf-resnet": Architecture(
        "image", "resnet", 4, 0, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]}
    ),
    "resnet": Architecture("torchvision", "resnet", 5, 0, {"build": _build_small_resnet}, side=64),
    "mobilenet_v2": Architecture(
        "torchvision", "MobileNetV2", 3, 0, {"inverted_residual_setting": MOBILE, "dropout": 0.0}
    ),
    "convnext": Architecture("torchvision", "convnext", 3, 0, {"build": _build_small_convnext}),
    "torchvision-vit": Architecture("torchvision", "VisionTransformer", 2 * DEPTH, 0, TORCH_VIT),
    "timm-vit": Architecture(
        "timm", "vit_tiny_patch16_224", 2 * DEPTH, 0, {"img_size": 32, "patch_size": 8, "depth": DEPTH, "embed_dim": 48}
    ),
}


def compute_loss_and_gradients(architecture, model, batch, seed=0):
    model.zero_grad()
    torch.manual_seed(seed)
    loss = architecture.compute_loss(model, batch)
    loss.backward()
    return {"loss": loss.detach(), **{name: parameter.grad for name, parameter in model.named_parameters()}}


def assert_loss_and_gradients_close(actual, expected, tolerance=1e-4):
    """Compares two results of `compute_loss_and_gradients`, relative to the largest gradient."""
    assert actual.keys() == expected.keys()
    scale = max(
        float(gradient.abs().max()) for name, gradient in expected.items() if gradient is not None and name != "loss"
    )
    for name, value in expected.items():
        assert (actual[name] is None) == (value is None), name
        if value is not None:
            torch.testing.assert_close(
                actual[name],
                value,
                rtol=tolerance,
                atol=tolerance * scale,
                msg=lambda text, name=name: f"{name}: {text}",
            )
