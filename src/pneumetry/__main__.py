"""The entry point of `python -m pneumetry`."""

from pneumetry.cli.main import main

main()
