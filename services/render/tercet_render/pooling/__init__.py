"""Inputs for models that pool, and IO processor plugins.

`service` calls `preparer`, directly or through a `plugin`. That chooses among the model's `prompts`, tokenizes `texts`,
passes them through its `saved_template` or pairs them by `joining`, and makes inputs by `fitting`.
"""
