# Learns from dataset.path alone, and acts near the data's own actions. Has measured results.
preset: fowm
offline_steps: 4000
steps: 0
loss:
  policy: 1
planner:
  trust_region: 1
  smoothing: 0.5
