"""Inputs for models that pool, and IO processor plugins.

`service` calls `preparer`, directly or through a `plugin`. That tokenizes `texts`, and makes inputs by `fitting`.
"""
