"""Runs the command as `python -m composer_fx.cli`, which Composer's launcher requires."""

import sys

from . import main

if __name__ == "__main__":
    sys.exit(main())
