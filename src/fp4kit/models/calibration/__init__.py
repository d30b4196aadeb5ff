"""Calibration: rounds each layer by GPTQ, so that its outputs on sample data stay near the original's."""

from fp4kit.models.calibration.sequential import Outcome, calibrate, key_of

__all__ = ["Outcome", "calibrate", "key_of"]
