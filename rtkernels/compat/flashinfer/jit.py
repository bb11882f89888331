"""Building kernels ahead. There are no modules to specify: `precompile` takes the calls instead."""

from rtkernels import precompile

__all__ = ["precompile"]
