# PDPP's settings for NIV. Set dataset.path. Needs a GPU, and has no measured results.
experiment: diffusion
seed: 217
steps: 6500
log_every: 50
eval_every: 250
checkpoint_every: 250
batch_size: 256
lr: 3e-4
warmup: 4500
halve_every: 6000
weight_decay: 0
grad_clip: 1e30
precision: fp32
dataset: {name: niv, standardise: false}
model: {denoiser: pdpp, width: 256, multipliers: [1, 2, 4], classifier_width: null}
noise: {levels: 50}
uncertainty: {samples: 1500, windows: null}
