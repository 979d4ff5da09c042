"""Finding clusters and queues on the local network, by multicast DNS and by AWDL."""
