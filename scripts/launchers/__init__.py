"""The launchers `local`, `tpu_vm`, `gke` and `slurm`, and the modules that they share.

A launcher is a module with `add_arguments(parser)` and `launch_job(job, options)`, which returns an exit status. The
first line of its docstring is its help text.
"""
