"""Jobs on the local network, with no addresses and no SSH: `-n N` here, `join` on the rest."""
