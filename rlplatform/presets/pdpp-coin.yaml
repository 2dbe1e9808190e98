# PDPP's settings for COIN. Set dataset.path. Needs a GPU, and has no measured results.
preset: pdpp-crosstask
steps: 160000
lr: 1e-5
halve_every: 10000
dataset: {name: coin}
