"""L2 access policy windows, and the part of the L2 that is set aside for persisting lines."""
