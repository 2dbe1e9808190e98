# Flow matching on a frozen ResNet-18, sized for a CPU. Set dataset.path. Has measured results.
experiment: imitation
steps: 10000
log_every: 250
eval_every: 2500
checkpoint_every: 2500

batch_size: 128
lr: 1e-3
warmup: 200
ema:
  decay: 0.99
