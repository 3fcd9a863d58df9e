"""How far a job has come, and what that says about the whole."""
