preset: tdmpc
steps: 8000
env:
  id: examples.reach:Reach-v0
  kwargs:
    inertia: 0  # One picture then shows the whole state. Otherwise, set model.frames.
  max_episode_steps: 20
  wrappers:
    - id: examples.reach:Camera
      kwargs: {size: 32}
