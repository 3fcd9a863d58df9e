from support.slurm_lab import _lab, _me, _on_laptop, _on_login_node  # noqa: F401
