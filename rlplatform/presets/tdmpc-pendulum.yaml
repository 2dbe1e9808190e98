# The demo: swings Pendulum-v1 up in 4,000 steps, in about a minute on a CPU.
preset: tdmpc
env:
  id: Pendulum-v1
  action_repeat: 2
steps: 4000
eval_every: 800
checkpoint_every: 800
device: cpu

variant: fowm
discount: 0.95
lr: 3e-3
ema_rate: 0.03
model:
  latent: 16
  hidden: 64
  encoder_hidden: 64
planner:
  iterations: 2
  samples: 64
  policy_samples: 6
  elites: 8
