"""From logits to tokens and logprobs. The work is only queued on the device, and is waited for later."""
