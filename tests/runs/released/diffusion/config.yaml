experiment: diffusion
name: diffusion
storage: /tmp/project/runs
seed: 0
steps: 20
init_from: null
runtime: local
workers: 1
device: cpu
threads: 1
log_every: 5
eval_every: 20
checkpoint_every: 20
checkpoint_seconds: 600.0
keep_checkpoints: 2
tracking:
  uri: "off"
  experiment: rlplatform
batch_size: 16
accumulate: 1
lr: 0.002
weight_decay: 0.1
grad_clip: 1.0e+30
precision: auto
cudnn_benchmark: false
dataset:
  path: null
  name: null
  features: null
  windows: annotations
  validation: 0.1
  test: 0.2
  split_seed: 0
  standardise: true
horizon: 3
oracle: none
model:
  denoiser: mlp
  width: 8
  blocks: 1
  multipliers:
  - 1
  - 2
  - 4
  attention: false
  kwargs: {}
  classifier_width: 2
  backbone: microsoft/resnet-18
  image_size: 224
noise:
  levels: 50
  mask: none
  form: additive
  normalise: minmax
  embeddings: null
sampler:
  method: ddim
  steps: 10
  clamp: false
  deterministic: true
ema:
  decay: 0.95
  start: 6
  every: 2
uncertainty:
  samples: 4
  windows: 2
end_weight: 10.0
warmup: 8
halve_every: null
classifier_lr: 0.001
train_windows: 32
