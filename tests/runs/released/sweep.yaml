name: sweep
base: regression.yaml
space:
  lr: {log_uniform: [1e-3, 1e-1]}
scheduler: asha
asha: {factor: 2, grace: 20}
budget: {trials: 3, concurrency: 1}
