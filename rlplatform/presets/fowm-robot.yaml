# Pretrains on dataset.path, then fine-tunes in real time on env.id. Tried on simulated arms only.
preset: fowm
env:
  realtime: true
log_every: 100
checkpoint_seconds: 120
loss:
  policy: 1
model:
  relative_to: auto
planner:
  iterations: 2
  smoothing: 0.5
