"""Real GPUs: CuPy's `RawModule` compiles, and the driver launches."""
