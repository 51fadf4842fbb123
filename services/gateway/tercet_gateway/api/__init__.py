"""The routes, in a package for each dialect. A dialect translates to one request, and from one stream of deltas."""
