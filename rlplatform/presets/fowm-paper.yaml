# FOWM's xArm settings, for its online phase alone. Set env.id. No measured results.
# The networks, losses and planner are the defaults of `experiment: tdmpc`.
experiment: tdmpc
env:
  action_repeat: 2
steps: 50000  # 25,000 decisions
eval_every: 2000
checkpoint_every: 2000
model:
  image_size: 84
replay:
  capacity: 10400  # 10,000 transitions, in episodes of 25
