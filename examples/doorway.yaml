# Learns a synthetic task with a sparse reward from a few demonstrations. Set dataset.path.
preset: modem
env:
  id: examples.doorway:Doorway-v0
steps: 1750
envs_per_worker: 4
warmup_steps: 300
eval_every: 250
eval_episodes: 30
discount: 0.9
reward_scale: 5  # `auto` needs to have seen a reward, which a run with no demonstrations may not.
