"""An engine's HTTP server with and without our kernels, timed by the engine's own benchmark."""
