"""The TD-MPC family: the original, FOWM and TD-MPC2."""
