# PushT from states, sized for a CPU. Set dataset.path to its demonstrations. Has measured results.
preset: imitation
env:
  id: gym_pusht/PushT-v0
  kwargs:
    obs_type: state
dataset:
  fps: 10
  relative_to: state[0:2]  # the pusher
  angles: state[4:5]  # the block's
steps: 30000
log_every: 1000
eval_every: 10000
checkpoint_every: 10000

batch_size: 256
lr: 2e-3
model:
  history: 2
  chunk: 16
  execute: 8
