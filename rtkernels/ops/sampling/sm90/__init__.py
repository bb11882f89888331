"""Sampling on Hopper: a cluster of blocks takes a row."""
