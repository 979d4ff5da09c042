"""Starting, supervising and stopping ranks: on this machine, over SSH, or on nodes that join."""
