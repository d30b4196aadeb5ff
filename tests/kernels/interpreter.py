"""Makes Triton's interpreter round as a GPU does, and run faster."""

from dataclasses import replace

import triton.language as tl
from triton.runtime import interpreter


def fuse_multiply_adds():
    """The interpreter rounds the product first. fp64 holds it exactly."""
    interpreter.interpreter_builder.create_fma = lambda x, y, z: interpreter.TensorHandle(
        (x.data.astype("float64") * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
    )


def spare_idle_work():
    """It checks all integer arithmetic for overflow and throws the answers away.

    It also patches all of `tl` again on every call inside a kernel, where once a launch is enough.
    """
    if not hasattr(interpreter, "_patch_lang"):
        return
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    patch, run, patched_modules = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch(function)

    def run_afresh(*args, **kwargs):
        patched_modules.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, run_afresh


def remember_types():
    """Working out the same few types and shapes for every value takes a third of its time."""
    build_type, build_tensor, types, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def block_type(self, element_ty, shape):
        if (key := (element_ty.name, *map(int, shape))) not in types:
            build_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key], element_ty=element_ty)

    def tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor
