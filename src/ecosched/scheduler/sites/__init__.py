"""Running jobs in other places: on ssh hosts, and through Slurm."""
