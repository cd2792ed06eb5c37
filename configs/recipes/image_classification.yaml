# Trains a ResNet-18 from scratch on a directory with a subdirectory of images for each class: data.path=DIRECTORY
task: image_classification

model:
  source: torchvision
  name: resnet18
  pretrained: false  # true starts from the ImageNet weights

data:
  path: ???
  image_size: 128
  augment: [crop, flip]
  batch_size: 64

optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.05}
scheduler: {name: cosine_annealing_with_warmup, t_warmup: 0.05dur}

trainer:
  max_duration: 20ep

algorithms:
  stochastic_residual: {drop_rate: 0.2, drop_distribution: linear}
  label_smoothing: {smoothing: 0.1}
