"""Fine-tuning: PEFT's adapters on packed layers, data parallelism, and quantisation-aware training."""

import importlib

from fp4kit.models.training import data_parallel
from fp4kit.models.training.qat import convert_qat, prepare_qat
from fp4kit.models.wrapping import once_needed

__all__ = ["convert_qat", "prepare_qat"]

# `adapters` imports PEFT, which is optional and slow to import.
once_needed("peft", lambda _: importlib.import_module("fp4kit.models.training.adapters").install())
once_needed("accelerate", data_parallel.wrap_accelerate)
once_needed("torch.distributed.utils", data_parallel.wrap_ddp)
