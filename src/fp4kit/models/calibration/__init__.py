"""Quantising with data: each layer is rounded so that its outputs stay nearest to the original model's."""

from fp4kit.models.calibration.schedule import Outcome, calibrate, key_of

__all__ = ["Outcome", "calibrate", "key_of"]
