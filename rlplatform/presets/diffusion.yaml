# A procedure planner for a laptop. With no dataset.path, on synthetic data. Has measured results.
experiment: diffusion
steps: 1000
log_every: 50
eval_every: 100
checkpoint_every: 500
batch_size: 128
lr: 2e-3
classifier_lr: 1e-3
warmup: 50
weight_decay: 0.1
grad_clip: 1e30
ema: {decay: 0.95, start: 100, every: 5}
sampler: {deterministic: true}
