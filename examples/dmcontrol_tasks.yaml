# One agent for three DMControl tasks, whose states and actions differ in size.
preset: tdmpc2-multitask
env:
  tasks:
    - dm_control/cartpole-swingup-v0
    - dm_control/reacher-easy-v0
    - dm_control/ball_in_cup-catch-v0
  action_repeat: 4
  max_episode_steps: 1000
steps: 300000
log_every: 3000
eval_every: 150000
checkpoint_every: 30000
warmup_steps: 15000
utd: 0.6
planner:
  iterations: 3
  min_std: linear(0.5, 0.05, 90000)
replay:
  alpha: 0
