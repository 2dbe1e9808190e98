# TD-MPC2 with 5M parameters, and the paper's rules for any task. Set env.id. No results.
# With 20 actions or more, the paper plans for 8 iterations.
preset: tdmpc2
discount: auto
warmup_steps: auto
model:
  termination: auto
