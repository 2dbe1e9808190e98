# Meta-World from states, by the protocol of TD-MPC2's paper, sized for one CPU core.
preset: tdmpc2
env:
  id: metaworld:reach-v3
  action_repeat: 2
  max_episode_steps: 200
steps: 50000
log_every: 2000
eval_every: 10000
checkpoint_every: 10000
eval_video: false  # Meta-World draws slowly with no GPU.
device: cpu
envs_per_worker: 2
round_length: 16
compile: true

discount: 0.95
reward_scale: 0.25
warmup_steps: 2000
utd: 0.4
batch_size: 96
lr: 2e-3
ema_rate: 0.03
model:
  latent: 32
  hidden: 96
  encoder_hidden: 96
  q_count: 2
  normalize_states: true
planner:
  iterations: 2
  samples: 32
  policy_samples: 8
  elites: 6
  temperature: 2
  min_std: linear(0.5, 0.1, 20000)
loss:
  reward: 0.5
  value: 0.2
  entropy: 1e-6  # With the paper's weight, a policy this small stays as random as it can be.
