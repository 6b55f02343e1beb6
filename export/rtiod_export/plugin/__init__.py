"""Multi-scale deformable attention as one CUDA kernel: for TensorRT as a plugin, and for torch."""
