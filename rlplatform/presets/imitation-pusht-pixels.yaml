# PushT from pixels, sized for a CPU. Set dataset.path to its demonstrations. Has measured results.
preset: imitation-pusht
env:
  kwargs:
    obs_type: pixels_agent_pos
dataset:
  observations:
    pixels: img
    agent_pos: state[0:2]
  angles: null
steps: 30000

batch_size: 64
lr: 2e-3
shift: 1
model:
  history: 1
  backbone: cnn
  image_size: 48
