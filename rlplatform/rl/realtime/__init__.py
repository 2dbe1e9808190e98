"""Driving a robot in real time: its control loop, and the process that the loop runs in."""
