# The original TD-MPC's DMControl settings, from states. Set env.id. No measured results.
# The paper counts decisions where this counts steps: with another action_repeat (8 for cartpole;
# 2 for walker and finger), scale warmup_steps and both schedules by it.
experiment: tdmpc
env:
  action_repeat: 4
steps: 500000
log_every: 1000
eval_every: 20000
eval_episodes: 10
checkpoint_every: 20000

variant: original
horizon: 5
discount: 0.99
warmup_steps: 20000
batch_size: 512
lr: 1e-3
model:
  latent: 50
  hidden: 512
  q_count: 2
  layer_norm: false
planner:
  horizon: linear(1, 5, 100000)
  iterations: 6
  samples: 512
  policy_samples: 25
  elites: 64
  min_std: linear(0.5, 0.05, 100000)
  uncertainty: 0
loss:
  consistency: 2
replay:
  capacity: 1000000
