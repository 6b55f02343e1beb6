"""CUDA backends. Each frame is one pinned upload, a resize on the device, one CUDA graph and one download."""
