# Fine-tunes pretrained SmolLM2-135M for 4-bit weights on your text: data.path=FILE
task: causal_lm

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  path: ???
  holdout: 0.05
  max_length: 128
  batch_size: 4

optimizer: {name: adamw, lr: 1e-4, weight_decay: 0}
scheduler: {name: linear_with_warmup, t_warmup: 0.1dur}

trainer:
  max_duration: 40ba
  eval_interval: 20ba
  eval_subset_num_batches: 8

algorithms:
  fuse_linear_cross_entropy: {}
  # Trains in float, and quantizes after the last step. An earlier start continues with quantization-aware training.
  # For vLLM, set activations: none and target: vllm.
  aware_substitution: {weights: int4, activations: int8, target: onnxruntime, start: 1.0, calibration_batches: 32}
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
