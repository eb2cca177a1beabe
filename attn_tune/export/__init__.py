"""Winners as something to deploy: a bundle, a table, or source code."""
