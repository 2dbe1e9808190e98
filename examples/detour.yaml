# Imitate a script that goes round a wall on either side. examples/detour.py has the commands.
preset: imitation
env:
  id: examples.detour:Detour-v0
dataset:
  path: ../detour_demos
steps: 5000
eval_every: 2500
eval_episodes: 50
lr: 6e-3
model:
  chunk: 8
  execute: 8
  mlp:
    hidden: 64
    blocks: 2
