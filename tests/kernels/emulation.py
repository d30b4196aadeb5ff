"""Gluon has no interpreter. Its pure functions run as Python, given stand-ins for what they call."""

import types


def as_python(module, **stand_ins):
    from triton.experimental.gluon import language as gl

    scope = {}
    for name, value in vars(module).items():
        if hasattr(value, "fn"):
            scope[name] = types.FunctionType(value.fn.__code__, scope)
        else:
            scope[name] = value.value if isinstance(value, gl.constexpr) else value
    scope.update(stand_ins)
    return types.SimpleNamespace(**scope)
