# TD3, from examples/td3.py, learns to swing a pendulum up.
experiment: examples.td3:TD3
env:
  id: Pendulum-v1
steps: 12000
warmup_steps: 1000
log_every: 200
eval_every: 2000
checkpoint_every: 2000
collector_device: cpu

hidden: 64
batch_size: 128
lr: 2e-3
discount: 0.98
tau: 0.02
