"""`@mlxcluster.remote`. Functions travel as source, and values as JSON and arrays."""
