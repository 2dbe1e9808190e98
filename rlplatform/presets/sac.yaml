# RLlib's SAC, as a baseline. By default on Pendulum-v1. Has measured results.
experiment: sac
env: {id: Pendulum-v1}
steps: 6000
log_every: 200
eval_every: 800
eval_episodes: 30
checkpoint_every: 800
warmup_steps: 800
batch_size: 128
lr: 1e-3
