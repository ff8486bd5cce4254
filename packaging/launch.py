"""The stand-alone program: the viewer, with whatever was dropped on it."""

import sys

from pneumetry.cli.main import main

sys.argv.insert(1, "view")
main()
