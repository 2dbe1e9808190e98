# Imitates the simulated arm's demonstrations from its angles and the ball's place. Set dataset.path.
preset: imitation
dataset:
  observations: {top: null, wrist: null}
  relative_to: angles
steps: 1000
model:
  chunk: 8
  execute: 4
