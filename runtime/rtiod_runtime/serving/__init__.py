"""The parts of `serve`, from captured frames to outputs."""
