from support.slurm_lab import _lab, _me  # noqa: F401
