"""The torch and transformers side. `mlx/` has files of the same names."""
