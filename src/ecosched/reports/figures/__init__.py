"""What is true of jobs."""
