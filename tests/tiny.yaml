preset: tdmpc
name: tiny
runtime: local
device: cpu
tracking: {uri: off}
env:
  id: examples.reach:Reach-v0
  kwargs: {radius: 0.4}
  max_episode_steps: 20
steps: 200
warmup_steps: 30
log_every: 25
eval_every: 100
eval_episodes: 2
eval_video: false
diagnostics: false
checkpoint_every: 40
horizon: 2
batch_size: 8
utd: 0.3
model: {latent: 8, hidden: 16, encoder_hidden: 16, q_count: 3}
planner: {iterations: 1, samples: 8, policy_samples: 2, elites: 4}
replay: {capacity: 96}
