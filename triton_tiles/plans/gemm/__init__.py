"""Plans a matrix product."""
