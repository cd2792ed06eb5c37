# Fine-tunes MiniLM on a table with the columns text and label: data.path=FILE
task: text_classification

model:
  name: sentence-transformers/all-MiniLM-L6-v2

data:
  path: ???
  max_length: 128
  batch_size: 32

optimizer: {name: adamw, lr: 1e-4}
scheduler: {name: linear_with_warmup, t_warmup: 0.1dur}

trainer:
  max_duration: 3ep

algorithms:
  skip_padding: {}
  fuse_parallel_linears: {}
  # Trains in float, and quantizes after the last step: 8 bits need no quantization-aware training.
  aware_substitution: {weights: int8, activations: int8, target: onnxruntime, start: 1.0, calibration_batches: 8}
