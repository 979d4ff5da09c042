"""Reinforcement learning's shared parts: rollouts, advantages and load balancing.

`coordinator.py` is the one to read first.
"""
