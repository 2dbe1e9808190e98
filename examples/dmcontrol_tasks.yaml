# One agent for three DMControl tasks, whose states and actions differ in size.
preset: tdmpc-dmcontrol
env:
  tasks:
    - dm_control/cartpole-swingup-v0
    - dm_control/reacher-easy-v0
    - dm_control/ball_in_cup-catch-v0
steps: 240000
log_every: 6000
eval_every: 120000
checkpoint_every: 30000
envs_per_worker: 2
warmup_steps: 15000
utd: 0.5
model:
  task_embedding: 16
planner:
  min_std: linear(0.5, 0.05, 90000)
