# RLlib's PPO, as a baseline, for discrete actions too. By default on CartPole-v1. Has measured results.
experiment: ppo
env: {id: CartPole-v1}
steps: 40000
log_every: 2000
eval_every: 4000
checkpoint_every: 8000
hidden: [64, 64]
rollout: 2000
batch_size: 125
lr: 1e-3
