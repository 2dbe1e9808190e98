# BMPC with the paper's settings, which need a GPU. Set env.id. No results.
preset: tdmpc2-auto
variant: bmpc
model:
  q_count: 2
reanalysis:
  every: 10
  windows: 20
