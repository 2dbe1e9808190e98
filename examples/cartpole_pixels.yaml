# DMControl's cartpole-swingup from pictures alone, on one CPU core.
preset: tdmpc-dmcontrol
env:
  id: dm_control/cartpole-swingup-v0
  action_repeat: 8
  camera: 48
  camera_only: true
steps: 200000
eval_every: 40000

warmup_steps: 8000
batch_size: 64
reward_scale: 0.125  # A step earns at most 1, and so does a decision.
model:
  frames: 3  # One picture does not show a speed.
loss:
  consistency: 2  # With more, all pictures may get the same latent before the reward is learned.
