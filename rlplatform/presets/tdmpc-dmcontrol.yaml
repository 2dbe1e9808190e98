# DMControl from states, sized for one CPU core. Set env.id. Has measured results.
preset: tdmpc
env:
  action_repeat: 4
steps: 70000
log_every: 1000
eval_every: 10000
eval_episodes: 10
checkpoint_every: 10000
device: cpu

variant: original
discount: 0.97
absorbing: false  # No episode terminates.
reward_scale: 0.25  # A step earns at most 1, and so does a decision.
warmup_steps: 5000
batch_size: 128
lr: 1e-3
ema_rate: 0.02
model:
  latent: 32
  hidden: 128
  encoder_hidden: 128
planner:
  samples: 120
  policy_samples: 8
  elites: 16
  min_std: linear(0.5, 0.05, 30000)
