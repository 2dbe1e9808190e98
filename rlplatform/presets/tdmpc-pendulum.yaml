# The demo: learns to swing Pendulum-v1 up in 4,000 steps, on a CPU.
preset: tdmpc
env:
  id: Pendulum-v1
  action_repeat: 2
steps: 4000
eval_episodes: 10
device: cpu
batch_size: 128
planner:
  iterations: 2
