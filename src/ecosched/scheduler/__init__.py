"""When a job runs: the queue, the planner and the daemon."""
