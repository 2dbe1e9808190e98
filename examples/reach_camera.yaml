# Reach as a real task would be: it has a camera, and does not stop when it succeeds.
preset: fowm
env:
  id: examples.reach:Reach-v0
  kwargs: {radius: 0.15, terminate: false}
  max_episode_steps: 25
  camera: 64
dataset:
  path: ../data/demos
  observations: {pixels: null}  # The agent acts from the state. Only the classifier looks.
offline_steps: 2000
steps: 1500
eval_every: 500
discount: 0.9
