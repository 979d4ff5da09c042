"""An optional accelerator for Linux CPUs, under either framework."""
