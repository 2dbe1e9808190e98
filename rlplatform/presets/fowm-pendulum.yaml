# Pendulum-v1 from a dataset, on a CPU. Set dataset.path. Has measured results.
preset: fowm
env:
  id: Pendulum-v1
  action_repeat: 4
dataset:
  stride: 4
offline_steps: 4000
steps: 2000
eval_every: 1000
eval_episodes: 30
device: cpu

discount: 0.93
utd: 2
batch_size: 128
lr: 2e-3
planner:
  iterations: 2
