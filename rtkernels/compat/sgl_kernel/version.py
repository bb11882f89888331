"""The release of sgl-kernel whose interface this is."""

__version__ = "0.3.9.post2"
