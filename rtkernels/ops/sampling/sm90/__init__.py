"""Sampling on Hopper and sm_100: a cluster of blocks takes a row."""
