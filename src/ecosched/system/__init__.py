"""Files, locks, the state folder and background processes."""
