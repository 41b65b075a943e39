"""A training loop: two workers sample, a trainer learns and pushes its weights to both.

python examples/rl_loop.py [--model NAME_OR_FOLDER]

The task is a toy: the reward is how often an answer uses the letter "e". The method is a policy
gradient that compares each answer with the others to the same prompt.
"""

import argparse
import tempfile

import torch
import trio
from transformers import AutoModelForCausalLM

import gpu_worker

PROMPTS = ["The steam engine", "Once upon a time"]
ANSWERS_PER_PROMPT = 8
MAX_TOKENS = 8


def reward(deltas):
    return "".join(delta.text for delta in deltas).count("e") / MAX_TOKENS


async def sample(router, prompt, step):
    """Several answers to one prompt, each a list of deltas. The router spreads them."""
    answers = [None] * ANSWERS_PER_PROMPT

    async def ask(index):
        seed = step * ANSWERS_PER_PROMPT + index
        options = {"max_tokens": MAX_TOKENS, "ignore_eos": True, "logprobs": 0, "seed": seed}
        answers[index] = [delta async for delta in router.generate(prompt, **options)]

    async with trio.open_nursery() as nursery:
        for index in range(ANSWERS_PER_PROMPT):
            nursery.start_soon(ask, index)
    return answers


def learn(model, optimizer, groups):
    """One step of the optimizer. Returns how far the workers' logprobs were from the trainer's."""
    drift = 0.0
    for prompt, answers in groups:
        tokens = torch.tensor([[t for d in deltas for t in d.token_ids] for deltas in answers])
        sampled = torch.tensor([[p for d in deltas for p in d.logprobs] for deltas in answers])
        rewards = torch.tensor([reward(deltas) for deltas in answers])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

        inputs = torch.cat([torch.tensor(prompt).expand(len(tokens), -1), tokens[:, :-1]], dim=1)
        logits = model(inputs, logits_to_keep=MAX_TOKENS).logits
        logprobs = logits.log_softmax(dim=-1).gather(2, tokens[..., None])[..., 0]
        # The ratio corrects for any difference between the policy that sampled and this one.
        ratios = (logprobs - sampled).exp().clamp(max=2)
        (-(ratios * advantages[:, None]).mean()).backward()
        drift = max(drift, (logprobs - sampled).abs().max().item())
    optimizer.step()
    optimizer.zero_grad()
    return drift


async def train(router, args):
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate)
    prompts = [await router.tokenize(prompt) for prompt in PROMPTS]
    for step in range(1, args.steps + 1):
        groups = [(prompt, await sample(router, prompt, step)) for prompt in prompts]
        # On a thread, so that the router goes on following its workers.
        drift = await trio.to_thread.run_sync(learn, model, optimizer, groups)
        await router.update_weights(model.state_dict(), version=step)

        answers = [deltas for _, group in groups for deltas in group]
        mean = sum(map(reward, answers)) / len(answers)
        version = answers[0][0].weights_version
        print(
            f"step {step}  sampled from {version}  drift {drift:.5f}  reward {mean:.3f}", flush=True
        )


async def main(args):
    with tempfile.TemporaryDirectory() as folder:
        addresses = [f"unix://{folder}/{name}" for name in ("first", "second")]
        options = {"dtype": "float32", "kv_blocks": 256}
        async with (
            gpu_worker.launch(args.model, address=addresses[0], allow_updates=True, **options),
            gpu_worker.launch(args.model, address=addresses[1], allow_updates=True, **options),
            gpu_worker.route(addresses, allow_updates=True) as router,
        ):
            await train(router, args)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    trio.run(main, parser.parse_args())
