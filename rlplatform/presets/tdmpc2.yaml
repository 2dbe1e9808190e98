# TD-MPC2's DMControl settings, with its default model of 5M parameters. Set env.id. No results.
# For episodes of T decisions the paper takes a discount of 1 - 5/T, kept within 0.95 and 0.995,
# and warms up for max(1000, 5T) decisions. With 20 actions or more, it plans for 8 iterations.
experiment: tdmpc
env:
  action_repeat: 2
steps: 1000000
log_every: 1000
eval_every: 50000
eval_episodes: 10
checkpoint_every: 50000

variant: tdmpc2
horizon: 3
discount: 0.99
warmup_steps: 5000
batch_size: 256
lr: 3e-4
grad_clip: 20
ema_rate: 0.01
ema_every: 1
model:
  latent: 512
  hidden: 512
  encoder_hidden: 256
  encoder_layers: 2
  q_count: 5
  image_size: 64
  frames: 3
planner:
  iterations: 6
  samples: 488
  policy_samples: 24
  elites: 64
  momentum: 0
  uncertainty: 0
loss:
  consistency: 20
  reward: 0.1
  value: 0.1
replay:
  capacity: 1000000
  alpha: 0
