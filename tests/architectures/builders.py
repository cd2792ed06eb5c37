"""Builds a tiny model, with batches and a loss, from a transformers model type or a timm model name."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers

VOCAB_SIZE, WIDTH, DEPTH, HEAD_COUNT, LABEL_COUNT, IMAGE_TOKEN_ID = 96, 32, 2, 4, 5, 95

# Each value replaces the config fields named beside it, where the config has them.
SIZES = {
    name: value
    for value, names in (
        (VOCAB_SIZE, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input"),
        (WIDTH, "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim pooler_hidden_size"),
        (WIDTH, "input_embedding_size output_embedding_size attention_hidden_size output_hidden_size lru_width"),
        (48, "intermediate_size ffn_dim d_ff n_inner dff d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim"),
        (48, "intermediate_size_mlp ffn_hidden_size dense_intermediate_size"),
        (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
        (DEPTH, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers"),
        (HEAD_COUNT, "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads"),
        (2, "num_key_value_heads num_experts_per_tok linear_num_key_heads linear_num_value_heads"),
        (8, "head_dim d_kv d_head kv_channels linear_key_head_dim linear_value_head_dim v_head_dim"),
        (8, "kv_lora_rank q_lora_rank mamba_d_state state_size mamba_chunk_size"),
        (4, "num_local_experts num_experts n_routed_experts rotary_dim qk_rope_head_dim qk_nope_head_dim"),
        (1, "n_group topk_group first_k_dense_replace"),
        (0, "pad_token_id"),
        (1, "bos_token_id decoder_start_token_id"),
        (2, "eos_token_id"),
    )
    for name in names.split()
}
AUTO_CLASSES = {
    "causal": "CausalLM",
    "masked": "MaskedLM",
    "seq2seq": "Seq2SeqLM",
    "image": "ImageClassification",
    "detection": "ObjectDetection",
    "segmentation": "SemanticSegmentation",
    "ctc": "CTC",
    "speech_seq2seq": "SpeechSeq2Seq",
    "vision_language": "ImageTextToText",
}
TEXT_TASKS = ("causal", "masked", "seq2seq")


def build_config(model_type, shrink=True, **options):
    """Returns a config with tiny sizes and no dropout. A tuple in `options` is a sub-config's type and options."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    defaults = vars(config_class()) if shrink else {}
    sizes = {name: size for name, size in SIZES.items() if isinstance(defaults.get(name, ""), int | None)}
    sub_configs = {name: build_config(value[0], **value[1]) for name, value in options.items() if type(value) is tuple}
    config = config_class(**sizes | options | sub_configs)
    for name, value in list(vars(config).items()):
        if ("drop" in name or "jitter" in name) and isinstance(value, float):
            setattr(config, name, 0.0)
    return config


@dataclass(frozen=True)
class Architecture:
    """A model type, with the number of residual connections that its design implies."""

    task: str  # a key of AUTO_CLASSES, or "timm"
    name: str
    count_residuals: Callable  # from the config; for timm, from the model's keyword options
    options: dict = field(default_factory=dict)
    image_size: int = 32

    def build_model(self):
        torch.manual_seed(0)
        if self.task == "timm":
            import timm

            model = timm.create_model(self.name, num_classes=LABEL_COUNT, **self.options)
        else:
            auto_class = getattr(transformers, f"AutoModelFor{AUTO_CLASSES[self.task]}")
            model = auto_class.from_config(build_config(self.name, **self.options)).float()
        with torch.no_grad():  # a zero head or layer scale would hide errors
            for parameter in model.parameters():
                if parameter.numel() and parameter.is_floating_point() and parameter.abs().max() < 1e-4:
                    parameter.normal_(std=0.1)
        return model.train()

    def get_residual_count(self, model):
        return self.count_residuals(self.options if self.task == "timm" else model.config)

    def make_batch(self, batch_size=4, length=12):
        """Returns keyword arguments for the model. Text is padded on the right."""
        images = torch.randn(batch_size, 3, self.image_size, self.image_size)
        token_ids = torch.randint(3, IMAGE_TOKEN_ID, (batch_size, length))
        mask = (torch.arange(length) < length - torch.arange(batch_size)[:, None] % 3 * 2).long()
        text = {"input_ids": token_ids * mask, "attention_mask": mask, "labels": token_ids.masked_fill(mask == 0, -100)}
        if self.task in TEXT_TASKS:
            return text
        if self.task == "vision_language":
            text["input_ids"][:, 1:5] = IMAGE_TOKEN_ID  # four patches an image
            return {**text, "pixel_values": images}
        if self.task == "ctc":
            return {"input_values": torch.randn(batch_size, 40 * length)}
        if self.task == "speech_seq2seq":
            return {"input_features": torch.randn(batch_size, 16, 16), "labels": text["labels"]}
        return {"x" if self.task == "timm" else "pixel_values": images}

    def compute_loss(self, model, batch):
        """Returns the model's own loss or, without labels, a fixed weighting of its logits."""
        if "labels" in batch:
            return model(**batch).loss
        logits = model(batch["x"]) if self.task == "timm" else model(**batch).logits
        return (logits * torch.linspace(-1, 2, logits.numel()).view(logits.shape)).mean()
