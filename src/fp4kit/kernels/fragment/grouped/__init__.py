"""Both kernels' main loops over a stack of experts, with the tiles dealt out on the device."""
