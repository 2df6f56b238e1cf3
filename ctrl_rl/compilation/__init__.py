"""The compiled step, CUDA graphs and tracing. Only this package uses torch's private APIs."""
