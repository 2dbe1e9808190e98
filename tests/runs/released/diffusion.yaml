preset: diffusion
name: diffusion
runtime: local
device: cpu
tracking: {uri: off}
keep_checkpoints: 2
steps: 20
log_every: 5
eval_every: 20
checkpoint_every: 20
batch_size: 16
warmup: 8
train_windows: 32
ema: {start: 6, every: 2}
model: {width: 8, blocks: 1, classifier_width: 2}
uncertainty: {samples: 4, windows: 2}
