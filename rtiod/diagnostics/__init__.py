"""`rtiod doctor`: checks of the installation, and GPU benchmarks against baselines."""
