# LeRobot's FOWM settings for PushT, from image and state. Set dataset.path. No measured results.
experiment: tdmpc
env:
  id: gym_pusht/PushT-v0
  kwargs:
    obs_type: pixels_agent_pos
offline_steps: 25000
steps: 25000
