# Fine-tunes SmolLM2-135M-Instruct on your conversations, then calibrates it to 4 bits: data.path=FILE.jsonl
task: causal_lm

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  path: ???
  format: chat
  holdout: 0.05
  max_length: 1024
  batch_size: 8

optimizer: {name: adamw, lr: 1e-4, weight_decay: 0}
scheduler: {name: linear_with_warmup, t_warmup: 0.1dur}

trainer:
  max_duration: 1ep
  eval_subset_num_batches: 32

algorithms:
  # These two leave the loss and the gradients unchanged.
  skip_padding: {}
  fuse_linear_cross_entropy: {}
  # Trains in float, and quantizes after the last step. For vLLM, set weights: int4 and target: vllm.
  aware_substitution: {weights: q4_0, target: llama.cpp, start: 1.0, calibration_batches: 32}
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
