# FOWM's settings for D4RL hopper. Set dataset.path. No measured results.
experiment: tdmpc
env:
  id: Hopper-v5
offline_steps: 500000
steps: 500000
log_every: 1000
eval_every: 20000
checkpoint_every: 20000

discount: 0.99
reward_scale: return_range
planner:
  iterations: 1
  uncertainty: 20
loss:
  expectile: 0.7
  advantage_scale: 3
replay:
  capacity: 200000
