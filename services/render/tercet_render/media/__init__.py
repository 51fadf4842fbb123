"""Images, from their URLs to the tiles that a worker takes and the tokens that stand for them.

`images` reads each from `sources` (or `download`), decodes it with `pictures`, and has `tiler` cut it for an `album`.
A `budget` bounds the memory that all requests take for this together.
"""
