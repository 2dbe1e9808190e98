# BMPC for one CPU core, from states. Set env.id. Has measured results.
preset: bmpc
steps: 100000
log_every: 2000
eval_every: 20000
checkpoint_every: 20000
device: cpu
envs_per_worker: 10  # They share the overhead of a plan.
round_length: 5
compile: true

utd: 0.4
batch_size: 64
lr: 1.5e-3
ema_rate: 0.06  # With so few updates, values have to travel further in each.
model:
  latent: 64
  hidden: 128
  encoder_hidden: 128
  dropout: 0
  normalize_states: true
planner:
  iterations: 2
  samples: 32
  policy_samples: 8
  elites: 8
  temperature: 2
  start: policy
  initial_std: 0.6
  min_std: 0.15
reanalysis:
  every: 12
  windows: 4
loss:
  reward: 0.3
  value: 0.2
  policy_value: 5
