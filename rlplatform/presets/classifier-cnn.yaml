# The same with a small network trained from scratch, which needs no download. Set dataset.path.
preset: classifier
steps: 1500
log_every: 50
eval_every: 100
checkpoint_every: 500
lr: 1e-3
shift: 2
model:
  backbone: cnn
  image_size: 64
  hidden: 64
