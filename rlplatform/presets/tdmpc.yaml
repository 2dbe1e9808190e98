# Any Gymnasium task with continuous actions, sized for a laptop. Set env.id.
experiment: tdmpc
steps: 20000
log_every: 200
eval_every: 1000
eval_episodes: 10
checkpoint_every: 1000
collector_device: cpu  # A network this small plans no faster on a GPU.

variant: original
horizon: 3
discount: 0.97
reward_scale: auto
warmup_steps: 1000
batch_size: 128
lr: 1e-3
ema_rate: 0.02
ema_every: 1
model:
  latent: 32
  hidden: 128
  encoder_hidden: 128
  q_count: 2
  normalize_states: true
  image_size: 48
planner:
  iterations: 3
  samples: 128
  policy_samples: 12
  elites: 16
  uncertainty: 0
