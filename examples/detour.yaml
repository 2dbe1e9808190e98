# Imitate a script that goes round a wall on either side. examples/detour.py has the commands.
preset: imitation
env:
  id: examples.detour:Detour-v0
dataset:
  path: ../detour_demos
steps: 2000
eval_every: 1000
eval_episodes: 50
lr: 3e-3
model:
  mlp:
    hidden: 64
    blocks: 2
