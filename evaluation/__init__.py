"""Measuring a model: rewards, G-Eval, GSM8K, and whether one result beats another."""
