experiment: tdmpc
env:
  action_repeat: 4
steps: 100000
log_every: 2000
eval_every: 20000
eval_episodes: 10
checkpoint_every: 20000
device: cpu
envs_per_worker: 10
round_length: 5
compile: true

variant: bmpc
horizon: 2
discount: auto
reward_scale: 0.5
warmup_steps: auto
utd: 0.6
batch_size: 96
lr: 1.5e-3
grad_clip: 20
ema_rate: 0.03
ema_every: 1
model:
  latent: 64
  hidden: 128
  encoder_hidden: 128
  q_count: 2
  dropout: 0
  termination: auto
  normalize_states: true
planner:
  iterations: 2
  samples: 32
  policy_samples: 8
  elites: 8
  momentum: 0
  uncertainty: 0
  temperature: 2
  start: policy
  initial_std: 0.6
  min_std: 0.15
reanalysis: {every: 10, windows: 8}
loss:
  reward: 0.3
  value: 0.2
  policy_value: 5
replay:
  capacity: 1000000
  alpha: 0
