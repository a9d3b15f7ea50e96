"""Mixed precision: only the operands of products are rounded."""
