"""How started ranks find each other, probe the network and become a `Group`."""
