"""The torch side of mlxcluster's interfaces, which load it by name when a rank needs it."""
