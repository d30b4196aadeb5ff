"""CUDA graphs and torch.compile."""

import torch


def captured(call, stream=None):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = call()
    return graph, result


def compiled(function, device, **options):
    """On a CPU, Inductor would spend its time in the C++ compiler."""
    torch.compiler.reset()
    if device.type != "cuda":
        options = {"backend": "aot_eager"}
    return torch.compile(function, fullgraph=True, **options)
