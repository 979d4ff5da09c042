"""Bytes between ranks: frames, the secure channel, routes, a mesh of sockets, and communicators."""
