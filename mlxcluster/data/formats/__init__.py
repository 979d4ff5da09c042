"""One reader for each format of table. Each yields a file as small batches of rows."""
