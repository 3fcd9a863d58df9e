"""The application. It prints nothing and sets no signal handlers."""
