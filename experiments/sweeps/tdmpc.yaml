# A grid over TD-MPC's planning horizon on Pendulum-v1, with two seeds: four trials.
base: tdmpc-pendulum
set:
  steps: 2400
  runtime: local  # Each trial already has a core of its own, and needs no actors.
  eval_every: 400
  eval_episodes: 10
  eval_video: false
space:
  horizon: {grid: [2, 5]}
seeds: 2
