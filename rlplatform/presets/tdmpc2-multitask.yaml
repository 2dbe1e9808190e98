# One TD-MPC2 agent for four Meta-World tasks, on one CPU core. Has measured results.
preset: tdmpc2-metaworld
env:
  id: null
  tasks:
    - metaworld:reach-v3
    - metaworld:drawer-open-v3
    - metaworld:window-open-v3
    - metaworld:button-press-topdown-v3
steps: 200000
eval_every: 40000
checkpoint_every: 40000
discount: auto
warmup_steps: 16000
model:
  task_embedding: 16
planner:
  # With less noise, the gripper learns to rest against the drawer's handle, and never hooks it.
  min_std: linear(1.0, 0.1, 160000)
replay:
  alpha: 0.6
