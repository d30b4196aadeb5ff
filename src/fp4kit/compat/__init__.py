"""Thin adapters to other libraries' interfaces and layouts."""

from fp4kit.compat import fireecho, gpumode, layouts

__all__ = ["fireecho", "gpumode", "layouts"]
