from tercet.runtime.errors import quoted


class BadAdapter(Exception):
    """The message ends the sentence "The adapter cannot be used: ..."."""


def not_adaptable(path: str) -> BadAdapter:
    if "experts" in path.split("."):
        return BadAdapter(f"{quoted(path)} is among the routed experts, which take no adapter; merge it into the model")
    if path.endswith(".kv_b_proj"):
        return BadAdapter(f"{quoted(path)} is absorbed into attention and takes no adapter; merge it into the model")
    return BadAdapter(f"{quoted(path)} is not one of this model's attention or MLP projections")
