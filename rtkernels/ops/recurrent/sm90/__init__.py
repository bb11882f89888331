"""The delta rule on Hopper."""
