"""Bytes between ranks: frames, the handshake, liveness, and a mesh of sockets."""
