"""The files of the page for trying the server in a browser. `api/server/pages.py` serves them."""
