preset: ppo
name: ppo
device: cpu
tracking: {uri: off}
keep_checkpoints: 2
steps: 128
rollout: 64
epochs: 1
log_every: 64
eval_every: 64
eval_episodes: 2
eval_video: false
checkpoint_every: 64
batch_size: 16
hidden: [8]
