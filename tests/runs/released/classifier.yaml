preset: classifier-cnn
name: classifier
runtime: local
device: cpu
tracking: {uri: off}
keep_checkpoints: 2
dataset: {path: recordings/camera, label: next.success, label_shift: 1}
steps: 20
log_every: 5
eval_every: 20
checkpoint_every: 20
batch_size: 8
sample_pictures: 0
model: {image_size: 16, hidden: 4}
