"""Thin adapters to other libraries' interfaces and layouts."""

from fp4kit.compat import gpumode, layouts

__all__ = ["gpumode", "layouts"]
