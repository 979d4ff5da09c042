"""The one training loop, with its sampler, checkpoints and run folder."""
