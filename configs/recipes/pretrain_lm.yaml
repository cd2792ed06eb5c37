# Pre-trains a Llama of SmolLM2-135M's shape from scratch on your text: data.path=FILE_OR_DIRECTORY
task: causal_lm

model:
  name: llama
  pretrained: false
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  options:
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
    tie_word_embeddings: true

data:
  path: ???
  holdout: 0.01
  max_length: 1024
  batch_size: 256

optimizer: {name: adamw, lr: 1e-3, betas: [0.9, 0.95], weight_decay: 0.1}
scheduler: {name: cosine_annealing_with_warmup, t_warmup: 0.02dur, alpha_f: 0.1}

trainer:
  max_duration: 10000ba
  eval_interval: 500ba
  eval_subset_num_batches: 100
  device_train_microbatch_size: 8

algorithms:
  # If several epochs overfit the text, add stochastic_residual: {drop_rate: 0.2, drop_distribution: linear}.
  fuse_linear_cross_entropy: {}
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
