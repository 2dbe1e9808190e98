# The demo, tuned for the least CPU time to a return of -200, and not for the fewest steps. Random
# steps cost almost nothing, and a longer plan needs fewer updates of the values.
preset: tdmpc-pendulum
warmup_steps: 3200
utd: 0.33
lr: 4e-3
ema_rate: 0.07
planner:
  horizon: 5
  iterations: 3
