preset: tdmpc
name: tasks-tdmpc
runtime: local
device: cpu
tracking: {uri: off}
env:
  max_episode_steps: 20
  tasks:
    - {id: "examples.reach:Reach-v0", name: reach, kwargs: {radius: 0.4}}
    - Pendulum-v1
steps: 100
warmup_steps: 40
log_every: 20
eval_every: 100
eval_episodes: 2
eval_video: false
checkpoint_every: 100
batch_size: 8
utd: 0.3
model: {latent: 4, hidden: 8, encoder_hidden: 8, task_embedding: 4}
planner: {iterations: 1, samples: 8, policy_samples: 2, elites: 4}
replay: {capacity: 192}
