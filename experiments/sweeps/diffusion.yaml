# Random search on the planner's synthetic set, where ASHA stops the worse ones early: six trials.
base: diffusion
set:
  steps: 300
  eval_every: 50
space:
  lr: {log_uniform: [1e-5, 1e-2]}
  model.width: {choice: [64, 128]}
metric: {name: eval/success_rate, mode: max}
scheduler: asha
asha: {factor: 3, grace: 100}
budget: {trials: 6, time: 9m}
