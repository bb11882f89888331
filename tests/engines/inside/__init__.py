"""What runs in an engine's own processes, which alone can import it."""
