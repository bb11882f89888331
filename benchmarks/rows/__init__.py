"""The benchmark rows, a module per family."""
