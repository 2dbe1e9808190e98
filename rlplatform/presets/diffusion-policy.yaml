# Diffusion Policy with the paper's settings, for a GPU. Set dataset.path. Has no measured results.
# It departs from the paper in these ways:
# - Pictures are shifted rather than cropped.
# - A chunk starts at the present step, and not at the oldest observation.
# - Each ResNet-18 is pretrained, with frozen batch norm. The paper's starts afresh, with group norm.
# - The average of the weights has a constant decay.
# - Gradients are clipped, as in LeRobot.
experiment: imitation
steps: 200000
log_every: 250
eval_every: 20000
checkpoint_every: 20000

batch_size: 64
lr: 1e-4
backbone_lr: 1e-4
betas: [0.95, 0.999]
weight_decay: 1e-6
warmup: 500
schedule: cosine
grad_clip: 10
shift: 6  # as far as a crop of 84 pixels from 96 can move
ema:
  decay: 0.995
  every: 10
model:
  head: diffusion
  denoiser: unet
  history: 2
  chunk: 16
  execute: 8
  sampling_steps: 100
  scaling: range
  backbone: microsoft/resnet-18
  fine_tune: true
  share_backbone: false
  image_size: 320  # The paper's real robots have pictures of 320 by 240.
  keypoints: 32
  unet:
    widths: [512, 1024, 2048]
    kernel: 5
    groups: 8
    embedding: 128
