"""What transformers itself says of a sequence, to hold every engine to."""

import pytest

TOLERANCE = 2e-3


def load_model(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype="float32").requires_grad_(False)


def perturbed(model, seed, only=""):
    """Add noise to the weights whose names contain `only`, in place, and return those."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    changed = {name: weight for name, weight in model.named_parameters() if only in name}
    for weight in changed.values():
        weight += 0.1 * weight.std() * torch.randn(weight.shape, generator=generator)
    return {name: weight.data for name, weight in changed.items()}


def assert_scored_as(model, prompt, deltas, *, top, greedy=True):
    """The tokens of `deltas`, and whichever logprobs they hold, are those of `model`."""
    import torch

    tokens = [token for delta in deltas for token in delta.token_ids]
    whole = [*prompt, *tokens]
    rows = model(torch.tensor([whole])).logits[0].log_softmax(dim=-1)
    if greedy:
        assert tokens == rows[len(prompt) - 1 : -1].argmax(dim=-1).tolist()
    scores = [
        pair
        for delta in deltas
        for pair in zip(delta.logprobs or [], delta.top_logprobs or [], strict=True)
    ]
    assert len(scores) == len(tokens)
    positions = dict(enumerate(scores, len(prompt)))
    first, *later = deltas
    if first.prompt_logprobs is not None:
        [nothing, *pairs] = zip(first.prompt_logprobs, first.prompt_top_logprobs, strict=True)
        assert (nothing, len(pairs)) == ((None, None), len(prompt) - 1)
        positions |= dict(enumerate(pairs, 1))
    assert {delta.prompt_logprobs for delta in later} <= {None}
    for position, (logprob, likeliest) in positions.items():
        row = rows[position - 1]
        assert logprob == pytest.approx(float(row[whole[position]]), abs=TOLERANCE)
        best = row.topk(top).values.tolist()
        assert list(likeliest.values()) == pytest.approx(best, abs=TOLERANCE)
        assert row[list(likeliest)].tolist() == pytest.approx(best, abs=TOLERANCE)


def penalised_tokens(model, prompt, count, **options):
    """Greedy tokens under vLLM's definitions of these options, one forward pass at a time."""
    import torch

    output = []
    for _ in range(count):
        logits = model(torch.tensor([prompt + output])).logits[0, -1].tolist()
        for token, bias in options.get("logit_bias", {}).items():
            logits[token] += bias
        penalty = options.get("repetition_penalty", 1)
        for token in {*prompt, *output}:
            logits[token] *= 1 / penalty if logits[token] > 0 else penalty
        for token in set(output):
            logits[token] -= options.get("frequency_penalty", 0) * output.count(token)
            logits[token] -= options.get("presence_penalty", 0)
        output.append(logits.index(max(logits)))
    return output


PENALTIES = [
    {"repetition_penalty": 0.5},
    {"presence_penalty": -2},
    {"frequency_penalty": -1.5},
    {"logit_bias": {7: 5.0, 9: 4.5}, "repetition_penalty": 1.3, "frequency_penalty": 0.7},
]
