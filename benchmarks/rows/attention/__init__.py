"""Decode, prefill and shared prefixes."""
