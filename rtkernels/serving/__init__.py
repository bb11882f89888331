"""What an engine keeps between steps, and what passes between the host and the GPU."""

__all__: list[str] = []
