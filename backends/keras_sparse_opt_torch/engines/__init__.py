"""The ways to run an update on torch: the two kernels, and gather and scatter."""
