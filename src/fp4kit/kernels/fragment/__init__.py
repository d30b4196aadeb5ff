"""The product for Hopper, Ampere and Ada: weights in MMA operand order, decoded in registers."""
