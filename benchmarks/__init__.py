"""Times each op beside its best rival: `python -m benchmarks [ID_PREFIX ...] [--json FILE]`."""
