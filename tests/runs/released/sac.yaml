preset: sac
name: sac
device: cpu
tracking: {uri: off}
keep_checkpoints: 2
env: {max_episode_steps: 20}
steps: 80
warmup_steps: 40
utd: 0.25
log_every: 20
eval_every: 40
eval_episodes: 2
eval_video: false
checkpoint_every: 40
batch_size: 16
hidden: [8]
