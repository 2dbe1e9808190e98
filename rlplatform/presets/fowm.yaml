# Pretrains on dataset.path, then fine-tunes in env.id, on a laptop. Has measured results.
preset: tdmpc
offline_steps: 5000
steps: 5000
warmup_steps: 0
lr: 1e-3
model:
  q_count: 5
planner:
  uncertainty: 1
