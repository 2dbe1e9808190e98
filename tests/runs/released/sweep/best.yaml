# Configuration 2, the best of its sweep: lr=0.0346047
experiment: examples.regression:Regression
seed: 0
steps: 40
init_from: null
runtime: local
workers: 1
device: cpu
threads: 1
log_every: 5
eval_every: 10
checkpoint_every: 10
checkpoint_seconds: 600.0
keep_checkpoints: 2
tracking:
  uri: "off"
  experiment: rlplatform
width: 8
lr: 0.0346047
