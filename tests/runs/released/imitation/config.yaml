experiment: imitation
name: imitation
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
keep_checkpoints: 3
tracking:
  uri: "off"
  experiment: rlplatform
  wandb: null
  tensorboard: false
placement:
  learner: {}
  collectors: {}
  wait_seconds: 900.0
recovery:
  restarts: 3
  storage_seconds: 600.0
batch_size: 8
accumulate: 1
lr: 0.001
weight_decay: 0.01
betas:
- 0.9
- 0.999
grad_clip: 1.0
precision: auto
cudnn_benchmark: false
dataset:
  path: /tmp/project/runs/recordings/states
  episodes: null
  exclude: null
  mask: null
  crop: {}
  resize: {}
  picture_range: {}
  cache: auto
  max_episode_steps: null
  holdout: null
  observations: {}
  action: null
  stride: 1
  fps: null
  action_low: null
  action_high: null
  relative_to: null
  angles: null
  corrections_only: true
env:
  id: null
  tasks: []
  kwargs: {}
  wrappers: []
  max_episode_steps: null
  action_repeat: 1
  camera: null
  camera_only: false
  fps: null
  timeout: null
  exclusive: false
  realtime: false
  max_action_change: null
  position: null
  relative_actions: false
  allow_untrained: false
  pause: false
  record: null
model:
  head: flow
  history: 1
  chunk: 4
  execute: 2
  ensemble: null
  sampling_steps: 10
  scaling: deviation
  use_task: true
  backbone: microsoft/resnet-18
  fine_tune: false
  share_backbone: true
  image_size: 128
  keypoints: 32
  denoiser: mlp
  mlp:
    hidden: 8
    blocks: 1
  unet:
    widths:
    - 32
    - 64
    - 128
    kernel: 5
    groups: 8
    embedding: 128
  act:
    width: 128
    heads: 4
    feed_forward: 512
    encoder_layers: 2
    decoder_layers: 1
    latent_layers: 2
    latent: 32
    kl_weight: 10.0
    dropout: 0.1
ema:
  decay: 0.99
  start: 400
  every: 10
backbone_lr: 1.0e-05
warmup: 5
schedule: cosine
shift: 4
task: null
eval_episodes: 20
eval_video: true
rank_by: max_reward
