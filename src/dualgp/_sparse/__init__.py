"""The whitened sparse posterior, its sites, and one pass over the rows."""
