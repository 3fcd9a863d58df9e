"""What reports say, apart from how it is shown."""
