"""`python -m roundel` is the `roundel` command."""

import sys

from roundel.cli import main

if __name__ == "__main__":
    sys.exit(main())
