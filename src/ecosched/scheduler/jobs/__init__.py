"""What a job is, how it may change, and where it is stored."""
