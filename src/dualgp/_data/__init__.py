"""A table of rows, and the one sum and the one map over them."""
