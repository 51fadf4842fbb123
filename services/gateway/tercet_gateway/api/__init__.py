"""The routes: a module or package for each API, which translates to one request and from one stream of deltas."""
