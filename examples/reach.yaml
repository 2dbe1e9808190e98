preset: tdmpc
steps: 5900
env:
  id: examples.reach:Reach-v0
  kwargs:
    radius: 0.1
