# Fine-tunes on the simulated arm in real time. Set dataset.path and classifier.run.
preset: fowm-robot
env:
  id: examples.arm:Arm-v0
  wrappers: [examples.arm:Operator]
  position: angles
dataset:
  observations: {top: null, wrist: null}  # Only the classifier looks through the cameras.
classifier:
  terminate: false  # The arm is paid for as long as it stays at the ball.
offline_steps: 500
steps: 900
