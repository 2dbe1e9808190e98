preset: bmpc-small
name: bmpc
runtime: local
compile: false
tracking: {uri: off, tensorboard: true}
env:
  id: examples.reach:Reach-v0
  kwargs: {radius: 0.4}
  max_episode_steps: 20
steps: 100
warmup_steps: 40
envs_per_worker: 2
log_every: 20
eval_every: 100
eval_episodes: 2
eval_video: false
checkpoint_every: 100
batch_size: 8
model: {latent: 8, hidden: 8, encoder_hidden: 8}
planner: {iterations: 1, samples: 8, policy_samples: 2, elites: 4}
reanalysis: {every: 3, windows: 2}
replay: {capacity: 96}
