"""What Tercet's services share, and the `tercet` command.

Tercet's public surface is its HTTP routes, its command line, the protos in `tercet.v1` and `tercet.plugins`. Every
other module, in this package and in the services' packages, is private and may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
