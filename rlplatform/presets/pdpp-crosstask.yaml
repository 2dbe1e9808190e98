# PDPP's settings for CrossTask. Set dataset.path. Needs a GPU, and has no measured results.
preset: pdpp-niv
steps: 24000
log_every: 200
eval_every: 1000
checkpoint_every: 1000
lr: 5e-4
warmup: 4000
dataset: {name: crosstask}
noise: {levels: 200}
