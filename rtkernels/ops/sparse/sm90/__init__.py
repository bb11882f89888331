"""The indexer's kernel for Hopper."""
