"""Models with a batch each, for the benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCAB_SIZE = 512  # few, so that the head, which no transform touches, doesn't dilute the ratios


@dataclass
class Workload:
    model: nn.Module
    inputs: Tensor
    labels: Tensor
    in_bf16: bool = False

    def loss(self, model: nn.Module) -> Tensor:
        with torch.autocast(self.inputs.device.type, torch.bfloat16, enabled=self.in_bf16):
            output = model(self.inputs)
            logits = output if isinstance(output, Tensor) else output.logits
            return F.cross_entropy(logits.flatten(0, -2), self.labels.flatten())

    def step(self, model: nn.Module) -> None:
        self.loss(model).backward()
        model.zero_grad()


def build_on_device(device: torch.device, build_workload: Callable[[], Workload]) -> Workload:
    """A GPU trains in mixed precision. As the default device for longer than this, it would slow every op."""
    with device:
        return replace(build_workload(), in_bf16=device.type == "cuda")


def build_causal_lm(architecture: str, width: int, layers: int, batch: int, length: int, **options: object) -> Workload:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        architecture,
        vocab_size=VOCAB_SIZE,
        hidden_size=width,
        intermediate_size=width * 8 // 3 // 64 * 64,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=max(1, width // 192) if width % 192 == 0 else width // 64,
        use_cache=False,
        **options,
    )
    tokens = torch.randint(VOCAB_SIZE, (batch, length))
    return Workload(AutoModelForCausalLM.from_config(config), tokens, tokens)


build_llama = partial(build_causal_lm, "llama")


def _get_encoder_sizes(width: int, layers: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
    }


def build_bert(width: int, layers: int, batch: int, length: int) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(vocab_size=VOCAB_SIZE, **_get_encoder_sizes(width, layers)))
    return Workload(model, torch.randint(VOCAB_SIZE, (batch, length)), torch.randint(2, (batch,)))


def build_vit(width: int, layers: int, batch: int, side: int) -> Workload:
    from transformers import ViTConfig, ViTForImageClassification

    model = ViTForImageClassification(ViTConfig(image_size=side, **_get_encoder_sizes(width, layers)))
    return Workload(model, torch.randn(batch, 3, side, side), torch.randint(2, (batch,)))


def build_timm_model(name: str, batch: int, side: int, **options: object) -> Workload:
    import timm

    model = timm.create_model(name, num_classes=10, **options)  # pyright: ignore[reportArgumentType]
    return Workload(model, torch.randn(batch, 3, side, side), torch.randint(10, (batch,)))


def build_resnet(name: str, batch: int, side: int) -> Workload:
    import torchvision

    return Workload(
        torchvision.models.get_model(name, num_classes=10),
        torch.randn(batch, 3, side, side),
        torch.randint(10, (batch,)),
    )


# Large enough to keep a GPU busy, apart from the last, which waits on kernel launches.
GPU_MODELS = {
    "llama": partial(build_llama, 2048, 4, 32, 1024),
    "bert": partial(build_bert, 768, 12, 128, 256),
    "vit": partial(build_timm_model, "vit_base_patch16_224", 256, 224),
    "resnet50": partial(build_timm_model, "resnet50", 256, 224),
    "llama-small": partial(build_llama, 256, 12, 8, 128),
}
