"""`python -m service` is the `kernelmill` command."""

from service.cli import main

main()
