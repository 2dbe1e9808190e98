# FOWM's settings for D4RL antmaze. Set dataset.path and env.id. No measured results.
preset: fowm-paper-hopper
env:
  id: null
reward_scale: 1
reward_shift: -1
planner:
  uncertainty: 3
loss:
  expectile: 0.9
  advantage_scale: 10
