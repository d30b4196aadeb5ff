"""Recognises another library's dense layers by their structure and their code, and turns them into fp4kit's.

`linears`, `embeddings` and `stacks` each know one kind of layer, and `weights` has what the kinds share.
`roles`, `weight_uses` and `fused_sets` find what a layer is to the model around it.
"""

from fp4kit.models.layers.weights import adopter, has_one_matrix, to_nk_order, weight_names

__all__ = ["adopter", "has_one_matrix", "to_nk_order", "weight_names"]
