# The demo: learns to swing Pendulum-v1 up in 4,000 steps, on a CPU.
preset: tdmpc
env:
  id: Pendulum-v1
  action_repeat: 4  # A plan then spans a good part of a swing.
steps: 4000
eval_every: 800
eval_episodes: 30  # With fewer, a policy that stalls from some starts can pass for the best.
checkpoint_every: 800
device: cpu

discount: 0.93
warmup_steps: 800
utd: 2
batch_size: 128
lr: 2e-3
planner:
  iterations: 2
