experiment: examples.regression:Regression
runtime: local  # It spawns no workers, so it has no use for Ray.
steps: 1000
eval_every: 200
checkpoint_every: 200
lr: 3e-3
