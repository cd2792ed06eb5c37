# An LLM Foundry recipe for a tiny MPT on a CPU. Only the last three lines are composer-fx's.
run_name: tiny-mpt
seed: 17
max_seq_len: 64

model:
  name: mpt_causal_lm
  init_device: cpu
  d_model: 64
  n_heads: 4
  n_layers: 2
  expansion_ratio: 2
  max_seq_len: ${max_seq_len}
  vocab_size: 384
  loss_fn: torch_crossentropy
  attn_config: {attn_impl: torch, fused_qkv: false}

tokenizer:
  name: tokenizer
  kwargs:
    model_max_length: ${max_seq_len}

train_loader: &loader
  name: text
  dataset:
    local: data
    split: train
    shuffle: false
    max_seq_len: ${max_seq_len}
  drop_last: true
  num_workers: 1

eval_loader: *loader

optimizer: {name: decoupled_adamw, lr: 3.0e-3, weight_decay: 0.0}
scheduler: {name: cosine_with_warmup, t_warmup: 2ba}

max_duration: 30ba
eval_first: true
eval_interval: 30ba
eval_subset_num_batches: 2
global_train_batch_size: 8
device_train_microbatch_size: 8
device_eval_batch_size: 8
precision: fp32
progress_bar: false
log_to_console: true
console_log_interval: 10ba
save_folder: checkpoints
save_interval: 30ba

algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
  fuse_parallel_linears: {}
  stochastic_residual: {drop_rate: 0.2}
  aware_substitution: {weights: int8, activations: int8}
