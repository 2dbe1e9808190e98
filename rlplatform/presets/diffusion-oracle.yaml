# An oracle planner, given the true task and ends in place of features. Has measured results.
preset: diffusion
oracle: ends
steps: 2500
halve_every: 1000
eval_every: 500
batch_size: 256
ema: {decay: 0.98}
dataset: {validation: 0}
