"""Reports for other programs. None holds a job's arguments, paths or environment."""
