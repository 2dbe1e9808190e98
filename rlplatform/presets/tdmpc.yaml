# Any Gymnasium task with continuous actions, sized for a laptop. Set env.id.
experiment: tdmpc
steps: 20000
log_every: 200
eval_every: 1000
eval_episodes: 20
checkpoint_every: 1000
collector_device: cpu  # A network this small gains little from a GPU.

variant: fowm
horizon: 3
discount: 0.95
absorbing: true
reward_scale: auto
warmup_steps: 1000
batch_size: 64
lr: 3e-3
ema_rate: 0.03
ema_every: 1
model:
  latent: 16
  hidden: 64
  encoder_hidden: 64
  q_count: 2
  normalize_states: true
  image_size: 32
planner:
  iterations: 3
  samples: 64
  policy_samples: 6
  elites: 8
  uncertainty: 0
