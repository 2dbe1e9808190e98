preset: imitation
name: imitation
runtime: local
device: cpu
tracking: {uri: off}
dataset: {path: recordings/states}
steps: 20
log_every: 5
eval_every: 20
checkpoint_every: 20
batch_size: 8
warmup: 5
model:
  chunk: 4
  execute: 2
  mlp: {hidden: 8, blocks: 1}
