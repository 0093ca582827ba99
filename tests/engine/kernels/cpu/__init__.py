"""The native kernels against NumPy. `test_cpu_builds.py` runs this folder on other builds too."""
