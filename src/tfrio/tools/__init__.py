"""What needs both directions: convert, verify and repair."""
