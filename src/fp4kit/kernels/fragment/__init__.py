"""The GEMMs for Hopper, Ada and Ampere: weights in MMA fragment order, dequantised in registers."""
