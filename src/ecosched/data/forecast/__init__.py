"""Our own forecast of a grid's intensity."""
