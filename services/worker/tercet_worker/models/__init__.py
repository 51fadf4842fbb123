"""Models, each written once over the operations in `tercet_worker.kernels`.

`base` is what the engine sees. `registry` picks a model that generates: `decoder`, as one of `families` with `rotary`,
`projection` and `siglip`, or else `fallback`. `pooling_registry` picks `encoder`, `pooled_decoder` or
`pooling_fallback`, which all end in `pooler`. Tensors come from `weights` (widened by `quantized`) or `dummy`, and
`layout` gives them their `tensor_names`. `parameters` cuts them for a `shard`, and may round them to `int8`.
"""
