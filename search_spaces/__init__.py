"""One TOML file per kernel family: its knobs and their values."""
