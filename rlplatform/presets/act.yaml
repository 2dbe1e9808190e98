# ACT with the paper's settings, for a GPU. Set dataset.path. Has no measured results.
# It departs from the paper in two ways: a learned vector tells the cameras apart, where the paper's
# code sets their maps side by side, and gradients are clipped, as in LeRobot.
experiment: imitation
steps: 100000
log_every: 250
eval_every: 10000
checkpoint_every: 10000

batch_size: 8
lr: 1e-5
backbone_lr: 1e-5
schedule: constant
weight_decay: 1e-4
grad_clip: 10
shift: 0
ema:
  decay: 0  # The weights are not averaged.
model:
  head: act
  history: 1
  chunk: 100
  execute: 100  # For the paper's temporal ensemble, set execute=1 and ensemble=0.01.
  backbone: microsoft/resnet-18
  fine_tune: true
  image_size: null
  act:
    width: 512
    heads: 8
    feed_forward: 3200
    encoder_layers: 4
    decoder_layers: 1  # The paper lists 7, but its code uses only the first one's output.
    latent_layers: 4
    latent: 32
    kl_weight: 10
    dropout: 0.1
