# A success classifier on a frozen ResNet-18. Set dataset.path. Has measured results.
experiment: classifier
steps: 300
log_every: 25
eval_every: 25
checkpoint_every: 100
