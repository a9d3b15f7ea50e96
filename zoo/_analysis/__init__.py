"""What a step costs, found by compiling it."""
