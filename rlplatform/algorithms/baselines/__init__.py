"""RLlib's SAC and PPO, to compare with."""
