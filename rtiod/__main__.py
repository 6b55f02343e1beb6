"""`python -m rtiod`, which is how `torchrun -m rtiod train` starts it."""

from rtiod.cli import main

main()
