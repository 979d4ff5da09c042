"""Everything in mlxcluster that imports torch."""
