"""The page for trying the server in a browser: its route, and in `static` its files."""
