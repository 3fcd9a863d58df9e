"""What runs used and emitted, and the limits on that."""
