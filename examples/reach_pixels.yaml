preset: tdmpc
steps: 11900
env:
  id: examples.reach:Reach-v0
  wrappers:
    - id: examples.reach:Camera
      kwargs: {size: 32}
model:
  frames: 2  # One picture does not show the velocity.
