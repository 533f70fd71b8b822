"""A virtual NVIDIA driver, on which the real CuPy, Numba and pynvml run unchanged."""
