# The demo's task from pictures alone, on one CPU core.
preset: tdmpc-pendulum
env:
  camera: 32
  camera_only: true
steps: 16000
eval_every: 4000
eval_episodes: 10
checkpoint_every: 4000

warmup_steps: 2000
utd: 1
batch_size: 64
lr: 1e-3
model:
  frames: 2  # One picture does not show a speed.
loss:
  consistency: 2  # With more, all pictures may get the same latent before the reward is learned.
