"""Grouped products on Hopper."""
