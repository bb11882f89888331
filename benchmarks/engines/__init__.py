"""vLLM's HTTP server with and without our kernels, timed by vLLM's own benchmark."""
