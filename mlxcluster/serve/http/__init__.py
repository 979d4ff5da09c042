"""The HTTP side of serving. It runs on rank 0, on one event loop beside the engine's thread."""
