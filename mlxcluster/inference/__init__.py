"""The one inference engine, for serving, `generate`, evaluation and rollouts.

`engine` schedules requests and samples tokens, and each rank's `runner` keeps the KV cache of its
stage. Nothing here knows an architecture.
"""
