"""Making and running machine code: the vector builder, targets, caches and thread team."""
