# Clones the demonstrations in dataset.path, then improves on them in env.id. Has measured results.
preset: tdmpc
clone_first: true
offline_steps: 500
steps: 10000
lr: 1e-3
