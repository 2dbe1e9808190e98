# Pretrains on dataset.path, then fine-tunes in real time on env.id. Tried on simulated arms only.
preset: fowm
env:
  realtime: true
log_every: 100
checkpoint_seconds: 120
planner:
  smoothing: 0.5
