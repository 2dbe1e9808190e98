# The original TD-MPC from three stacked 84x84 pictures. Set env.id. No measured results.
preset: tdmpc-paper
batch_size: 256
lr: 3e-4
model:
  image_size: 84
  frames: 3
