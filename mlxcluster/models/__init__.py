"""Models as chains of segments, written once against the array protocol."""
