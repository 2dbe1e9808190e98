# FOWM's xArm settings, offline then online. Set dataset.path and env.id. No measured results.
preset: fowm-paper
offline_steps: 25000
