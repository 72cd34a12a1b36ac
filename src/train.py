"""`python -m src.train ...` in a checkout is `skyablate train ...`."""

import sys

from skyablate.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
