import torch


def worst_stepwise_error(reference, prompt, answer):
    """Each token is judged by a pass over all that came before it, whose length picks the factors."""
    tokens = [*prompt, *answer.token_ids]
    rows = [*reference(torch.tensor([prompt])).logits[0, :-1]]
    rows += [reference(torch.tensor([tokens[:end]])).logits[0, -1] for end in range(len(prompt), len(tokens))]
    return max(
        (row.log_softmax(-1)[position.token_ids] - torch.tensor(position.logprobs)).abs().max().item()
        for row, position in zip(rows, answer.prompt_logprobs + answer.logprobs, strict=True)
    )
