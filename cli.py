"""Runs the command line from a checkout: python cli.py search."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # The checkout would hide the installed package, which alone has db/ and search_spaces/ inside it.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    from attn_tune.commands import main

    main()
