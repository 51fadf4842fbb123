"""OpenAI's form for a part of a list."""

from tercet_gateway.protocol.schema import Json


def list_body(found: list[Json], limit: int) -> Json:
    """`found` has more than `limit` entries if the list goes on."""
    data = found[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(found) > limit}
