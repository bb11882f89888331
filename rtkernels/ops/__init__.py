"""The ops, a package per family: public functions, checks, and choice of kernel.

Families meet only in `common` or through each other's `__init__`.
"""
