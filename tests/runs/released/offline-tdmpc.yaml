preset: fowm
name: offline-tdmpc
runtime: local
device: cpu
tracking: {uri: off}
keep_checkpoints: 2
env:
  id: examples.reach:Reach-v0
  kwargs: {radius: 0.4}
  max_episode_steps: 20
dataset: {path: recordings/states}
offline_steps: 20
steps: 60
log_every: 10
eval_every: 40
eval_episodes: 2
eval_video: false
checkpoint_every: 40
batch_size: 8
utd: 0.3
model: {latent: 4, hidden: 8, encoder_hidden: 8, q_count: 2}
planner: {iterations: 1, samples: 8, policy_samples: 2, elites: 4}
replay: {capacity: 96}
