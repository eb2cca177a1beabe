"""Runs the command line from a checkout: python cli.py search."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # The checkout would hide the installed package, which alone has db/ and search_spaces/ inside it.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    try:
        from attn_tune.commands import main
    except ModuleNotFoundError as missing:
        sys.exit(f"Error: {missing}; install the project first: pip install {Path(__file__).resolve().parent}")

    main()
