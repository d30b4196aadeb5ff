"""Calibration: rounds each layer by GPTQ, so that its outputs on sample data stay near the original's."""

from fp4kit.models.calibration.block import Calibrated
from fp4kit.models.calibration.sequential import Calibration
from fp4kit.models.calibration.workspace import Workspace

__all__ = ["Calibrated", "Calibration", "Workspace"]
