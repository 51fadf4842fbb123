"""Reads the arguments of a call, in each syntax, as JSON."""
