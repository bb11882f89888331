"""MLA on Hopper."""
