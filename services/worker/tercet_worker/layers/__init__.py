"""The layers that models are made of. Each reads its tensors from a `WeightLoader` and computes with its kernels.

Layers call each other's `forward` directly, since `nn.Module.__call__` would cost microseconds a layer in every step.
"""
