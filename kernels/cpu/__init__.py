"""Runs Numba kernels inside XLA executables on a CPU.

`library.py` is the interface to JAX. It imports neither Numba nor the kernels: `kernels/cpu_build.py` compiles those
in a child process, and the disk cache stores the machine code.
"""
