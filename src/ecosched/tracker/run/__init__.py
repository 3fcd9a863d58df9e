"""One run: its folder, and the supervisor that starts and meters it."""
