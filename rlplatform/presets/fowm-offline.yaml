# Learns from dataset.path alone, and plans only near the data's actions. Has measured results.
preset: fowm
steps: 0
planner:
  trust_region: 1
