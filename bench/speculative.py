"""Measures speculative decoding on the embedded model: python bench/speculative.py [--model M] [--draft M]"""

import argparse
import asyncio
import statistics
from pathlib import Path

import aiohttp

from hames.definitions.models import EMBEDDED_MODEL, ModelSpec
from hames.embedded.processes import EmbeddedModels

NOTE = (
    "The delivery for order 4417 left our warehouse on Monday morning and should reach the customer by Thursday. "
    "If nobody is at home, the driver will leave it with a neighbour and put a card through the door."
)
PROMPTS = {
    "prose": "Explain in a paragraph why the sky is blue.",
    "copying": f"Repeat this note word for word, but change Thursday to Friday:\n\n{NOTE}",
}


async def measure(spec: ModelSpec, max_tokens: int, repeats: int) -> None:
    models = EmbeddedModels()
    try:
        url = await models.endpoint(spec, Path()) + "/chat/completions"
        for name, prompt in PROMPTS.items():
            request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "temperature": 0}
            runs = [await timings(url, request) for _ in range(repeats)]
            speed = statistics.median(run["predicted_per_second"] for run in runs)
            guesses = f"{runs[0].get('draft_n_accepted', 0)} of {runs[0].get('draft_n', 0)} guesses right"
            print(f"{spec.local.speculative or 'off':<6} {name:<8} {speed:6.1f} tokens/s   {guesses}", flush=True)
    finally:
        await models.close()


async def timings(url: str, request: dict) -> dict:
    async with (
        aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout()) as session,
        session.post(url, json=request) as reply,
    ):
        return (await reply.json())["timings"]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=EMBEDDED_MODEL)
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for options in ({}, {"speculative": "ngram"}, {"speculative": "draft", "draft": args.draft}):
        local = options | {"threads": args.threads}
        spec = ModelSpec(provider="local", model=args.model, context_window=1024, local=local)
        await measure(spec, args.tokens, args.repeats)


if __name__ == "__main__":
    asyncio.run(main())
