"""The MLX and mlx-lm side. `torch/` has files of the same names."""
