"""What the two dialects' schemas share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, StrictBool

from tercet.runtime.errors import InvalidRequest

_MAX_FIELDS = 64


def few_fields(value: Any) -> Any:
    """Where unknown fields are forbidden, pydantic would report each of a million."""
    if isinstance(value, dict) and len(value) > _MAX_FIELDS:
        raise ValueError("it has unknown fields")
    return value


def _refuse_joint(joint: bool) -> bool:
    if joint:
        raise InvalidRequest("joint needs a diffusion model, and this server runs none.")
    return joint


FEW_FIELDS = BeforeValidator(few_fields)
Joint = Annotated[StrictBool, AfterValidator(_refuse_joint)]
