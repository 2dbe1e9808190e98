# Optuna on the small CNN, with a synthetic recording of examples/reach.py: five trials.
base: classifier-cnn
set:
  dataset: {path: ../../examples/reach_demos, label: next.success, label_shift: 1}
  model.image_size: 32
  steps: 400
  sample_pictures: 0
space:
  lr: {log_uniform: [2e-4, 1e-2]}
  model.dropout: {uniform: [0, 0.3]}
  shift: {integer: [0, 2]}
search: optuna
budget: {trials: 4}
confirm: {top: 1, seeds: 1}
