"""A soak test with fault injection. See `__main__`."""
