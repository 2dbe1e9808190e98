# The original TD-MPC's settings for dog. Set env.id. No measured results.
preset: tdmpc-paper-humanoid
batch_size: 2048
lr: 3e-4
planner:
  iterations: 8
