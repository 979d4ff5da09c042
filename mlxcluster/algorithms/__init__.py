"""Ways to spread an update over ranks, one to a file, written against the array protocol."""
