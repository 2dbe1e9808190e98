experiment: examples.regression:Regression
name: regression
runtime: local
device: cpu
tracking: {uri: off}
keep_checkpoints: 2
width: 8
steps: 40
log_every: 5
eval_every: 10
checkpoint_every: 10
