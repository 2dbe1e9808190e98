# The original TD-MPC's settings for humanoid. Set env.id. No measured results.
preset: tdmpc-paper
env:
  action_repeat: 2
warmup_steps: 10000
model:
  latent: 100
planner:
  horizon: linear(1, 5, 50000)
  iterations: 12
  min_std: linear(0.5, 0.05, 50000)
