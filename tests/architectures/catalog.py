"""The architectures under test. Each residual count follows from the model's design and its config."""

from .builders import DEPTH, IMAGE_TOKEN_ID, VOCAB_SIZE, WIDTH, Architecture

ARCHITECTURES = {}


def add_architectures(task, names, count_residuals, image_size=32, /, **options):
    for name in names.split():
        ARCHITECTURES[f"{task}-{name}"] = Architecture(task, name, count_residuals, options, image_size)


def count_per_layer(residuals_per_layer):
    return lambda config: residuals_per_layer * config.num_hidden_layers


def count_encoder_decoder(config):
    """Attention and an MLP in each layer, and cross-attention in a decoder layer."""
    if hasattr(config, "encoder_layers"):
        return 2 * config.encoder_layers + 3 * config.decoder_layers
    return 2 * config.num_layers + 3 * config.num_decoder_layers


def count_per_stage_block(residuals_per_block):
    return lambda config: residuals_per_block * sum(config["depths"] if isinstance(config, dict) else config.depths)


def count_both_towers(config):
    # The language model reads the vision tower's last layer, so every layer is used.
    return 2 * config.text_config.num_hidden_layers + 2 * config.vision_config.num_hidden_layers


SEQUENTIAL = count_per_layer(2)  # attention, then an MLP
SINGLE = count_per_layer(1)  # one mixer, or attention and an MLP that are summed before the add

# Dense decoders.
add_architectures(
    "causal",
    """apertus arcee biogpt bitnet bloom ctrl ernie4_5 gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode granite helium
    ministral mistral mpt nemotron olmo olmo2 olmo3 openai-gpt opt persimmon phi3 qwen2 qwen3 seed_oss smollm3 stablelm
    starcoder2 vaultgemma xglm llama diffllama""",
    SEQUENTIAL,
)
add_architectures("causal", "gpt_neo", SEQUENTIAL, attention_types=[[["global", "local"], 1]])
add_architectures("causal", "gpt_neox phi gptj codegen falcon", SINGLE)
add_architectures("causal", "cohere cohere2", SEQUENTIAL)  # parallel, but each is added to the stream

# Mixtures of experts.
add_architectures(
    "causal",
    "mixtral qwen2_moe qwen3_moe olmoe granitemoe granitemoeshared gpt_oss glm4_moe flex_olmo llama4_text jetmoe",
    SEQUENTIAL,
)
add_architectures("causal", "deepseek_v2 deepseek_v3", SEQUENTIAL, num_key_value_heads=4, head_dim=4)
add_architectures(
    "causal",
    "dbrx",
    SEQUENTIAL,
    attn_config={"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
    ffn_config={"ffn_hidden_size": WIDTH, "hidden_size": WIDTH, "moe_num_experts": 4, "moe_top_k": 2},
)

# State-space models, linear attention and hybrids.
add_architectures("causal", "mamba falcon_mamba", SINGLE)
add_architectures("causal", "mamba2", SINGLE, num_heads=8, n_groups=2, chunk_size=8)
add_architectures("causal", "rwkv", SEQUENTIAL)
add_architectures("causal", "recurrent_gemma", SEQUENTIAL, block_types=["recurrent", "attention"])
add_architectures("causal", "qwen3_next qwen3_5_text", SEQUENTIAL, layer_types=["linear_attention", "full_attention"])
add_architectures("causal", "lfm2", SEQUENTIAL, layer_types=["conv", "full_attention"])
add_architectures("causal", "bamba", SEQUENTIAL, attn_layer_indices=[1], mamba_n_heads=8, mamba_d_head=8)
add_architectures("causal", "jamba", SEQUENTIAL, attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False)

# Encoders and encoder-decoders.
add_architectures(
    "masked",
    """bert camembert convbert data2vec-text deberta deberta-v2 distilbert electra ernie layoutlm megatron-bert
    modernbert mpnet rembert roberta roberta-prelayernorm roformer squeezebert xlm xlm-roberta xlm-roberta-xl""",
    SEQUENTIAL,
)
add_architectures("masked", "albert", lambda config: 2 * config.num_hidden_groups)  # layers share their modules
add_architectures(
    "seq2seq",
    "bart blenderbot blenderbot-small m2m_100 marian mbart mt5 mvp pegasus plbart umt5",
    count_encoder_decoder,
)
add_architectures("seq2seq", "t5", count_encoder_decoder, decoder_start_token_id=1)

# Image classification.
PATCHES = {"image_size": 32, "patch_size": 8}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [2, 1, 1, 1]}
add_architectures("image", "beit data2vec-vision dinov2 dinov2_with_registers ijepa vit vit_msn", SEQUENTIAL, **PATCHES)
add_architectures("image", "resnet", count_per_stage_block(1), 64, **RESNET)
add_architectures("image", "regnet", count_per_stage_block(1), 64, groups_width=8, **RESNET)
add_architectures(
    "image", "convnext convnextv2", count_per_stage_block(1), num_stages=2, hidden_sizes=[16, 32], depths=[2, 1]
)
add_architectures(
    "image",
    "swin swinv2",
    count_per_stage_block(2),
    shrink=False,
    embed_dim=16,
    depths=[2, 2],
    num_heads=[2, 2],
    window_size=4,
)
add_architectures("image", "poolformer", count_per_stage_block(2), hidden_sizes=[8, 8, 16, 16], depths=[2, 1, 1, 1])

# Detection and segmentation.
BACKBONE = {"backbone_config": ("resnet", {**RESNET, "out_indices": [4]}), "num_queries": 6}
PYRAMID = {"backbone_config": ("resnet", {**RESNET, "out_indices": [1, 2, 3, 4]}), "use_auxiliary_head": False}
add_architectures(
    "detection",
    "detr conditional_detr table-transformer",
    lambda config: count_encoder_decoder(config) + sum(config.backbone_config.depths),
    64,
    **BACKBONE,
)
add_architectures("detection", "yolos", SEQUENTIAL, image_size=[32, 32], patch_size=8, num_detection_tokens=4)
add_architectures("segmentation", "upernet", lambda config: sum(config.backbone_config.depths), 64, **PYRAMID)
add_architectures(
    "segmentation",
    "segformer",
    count_per_stage_block(2),
    64,
    hidden_sizes=[8, 8, 16, 16],
    depths=[2, 1, 1, 1],
    num_attention_heads=[1, 1, 2, 2],
    decoder_hidden_size=16,
)

# Speech.
WAVEFORM = {
    "conv_dim": [16, 16],
    "conv_stride": [5, 4],
    "conv_kernel": [10, 4],
    "num_conv_pos_embeddings": 5,
    "num_conv_pos_embedding_groups": 4,
    "mask_time_prob": 0.0,
}
add_architectures("ctc", "wav2vec2 hubert unispeech data2vec-audio wavlm", SEQUENTIAL, **WAVEFORM)
add_architectures("ctc", "wav2vec2-conformer", count_per_layer(4), **WAVEFORM)  # two MLPs, attention, a convolution
add_architectures("speech_seq2seq", "whisper", count_encoder_decoder, num_mel_bins=16, max_source_positions=8)
add_architectures(
    "speech_seq2seq", "speech_to_text", count_encoder_decoder, input_feat_per_channel=16, conv_channels=16
)

# Vision-language models.
VISION = {"image_size": 32, "patch_size": 16}
add_architectures(
    "vision_language",
    "llava",
    count_both_towers,
    vision_config=("clip_vision_model", VISION),
    text_config=("llama", {}),
    image_token_index=IMAGE_TOKEN_ID,
    vision_feature_layer=-1,
)
for model_type, text_type, model_options in (
    ("gemma3", "gemma3_text", {"mm_tokens_per_image": 4}),
    ("paligemma", "gemma", {"projection_dim": WIDTH, "vocab_size": VOCAB_SIZE}),
):
    add_architectures(
        "vision_language",
        model_type,
        count_both_towers,
        vision_config=("siglip_vision_model", {**VISION, "vision_use_head": False}),
        text_config=(text_type, {}),
        image_token_index=IMAGE_TOKEN_ID,
        **model_options,
    )

# timm.
TIMM_VIT = {"img_size": 32, "patch_size": 8, "depth": DEPTH, "embed_dim": 48, "num_heads": 4}
add_architectures(
    "timm",
    "vit_tiny_patch16_224 deit3_small_patch16_224 beit_base_patch16_224 eva02_tiny_patch14_224",
    lambda options: 2 * options["depth"],
    **TIMM_VIT,
)
add_architectures(
    "timm", "convnext_atto convnextv2_atto", count_per_stage_block(1), depths=[2, 1, 1, 1], dims=[8, 8, 16, 16]
)
add_architectures(
    "timm",
    "resnet18 seresnet18",
    lambda options: sum(options["layers"]),
    64,
    layers=[2, 1, 1, 1],
    channels=[8, 8, 16, 16],
)
