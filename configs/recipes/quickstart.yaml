# A small Llama learns Python's own documentation, with three of the transforms. Downloads nothing.
task: causal_lm

model:
  name: llama
  pretrained: false
  tokenizer: bytes
  options:
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 3
    num_attention_heads: 4
    num_key_value_heads: 2

data:
  path: builtin:pydoc
  holdout: 0.05
  max_length: 64
  batch_size: 16

optimizer: {name: adamw, lr: 2e-3, betas: [0.9, 0.95]}
scheduler: {name: cosine_annealing_with_warmup, t_warmup: 0.1dur, alpha_f: 0.1}

trainer:
  max_duration: 200ba
  eval_interval: 50ba
  save_interval: 50ba

algorithms:
  fuse_parallel_linears: {}
  stochastic_residual: {drop_rate: 0.1}
  aware_substitution: {weights: int4, activations: int8, target: onnxruntime}
