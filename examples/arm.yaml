# Fine-tunes on the simulated arm in real time. Set dataset.path and classifier.run.
preset: fowm-robot
env:
  id: examples.arm:Arm-v0
  wrappers: [examples.arm:Operator]
  position: angles
dataset:
  observations: {top: null, wrist: null}  # Only the classifier looks through the cameras.
offline_steps: 1000
steps: 500
