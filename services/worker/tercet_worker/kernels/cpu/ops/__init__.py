"""The operations, each a class under `@operation`. Every module in this folder is found and compiled."""
