"""Greedy generation in transformers with attn_implementation="attn_tune", beside "sdpa", in tokens per second.

The weights are random: Llama 3 8B's shapes in bfloat16 on a GPU, and SmolLM2 135M's in float32 on the CPU. The two take
turns, and the best turn counts. A turn generates twice. Its first pass has lengths that no call had before, as a user's
have, and so pays for whatever either side prepares for a new length; `again` is the second pass.
"""

import time
from functools import partial
from typing import Any

import click
import torch
from harness import Figures, Report, Script
from transformers import AutoModelForCausalLM, LlamaConfig

from attn_tune.commands.options import json_option, target_option
from attn_tune.errors import WrongResultError
from attn_tune.integrations.transformers import NAME
from attn_tune.targets import open_target

FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
MODELS = {"cuda": ((32, 4096, 14336, 32, 8), 128256), "cpu": ((30, 576, 1536, 9, 3), 49152)}
DTYPES = {"cuda": "bfloat16", "cpu": "float32"}
CASES = {"cuda": ("1x8192", "1x32768", "8x4096"), "cpu": ("1x4096", "4x1024")}
MOST_LOGIT_ERROR = 0.2  # of their norm, which leaves room for rounding to bfloat16 in every layer


class Clock:
    """A streamer: generate hands it the prompt and then each token, on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def build_model(device: str, dtype: str, layers: int | None) -> Any:
    sizes, vocabulary = MODELS[device]
    fields = dict(zip(FIELDS, sizes, strict=True)) | ({"num_hidden_layers": layers} if layers else {})
    config = LlamaConfig(**fields, vocab_size=vocabulary, max_position_embeddings=2**17, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def prompts(model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    """Padded on the left: the sequences have from all of the length down to about half."""
    padding = torch.arange(batch)[:, None] * length // (2 * batch)
    tokens, real = torch.randint(model.config.vocab_size, (batch, length)), torch.arange(length) >= padding
    return {"input_ids": tokens.to(model.device), "attention_mask": real.long().to(model.device)}


def generate(model: Any, inputs: dict[str, torch.Tensor], **options: Any) -> tuple[float, float, torch.Tensor]:
    """Tokens per second of the prompt and of the rest, and the first logits."""
    clock, real = Clock(), inputs["attention_mask"]
    result = model.generate(**inputs, **options, streamer=clock, output_logits=True, return_dict_in_generate=True)
    start, first, *rest = clock.times
    return int(real.sum()) / (first - start), len(real) * len(rest) / (rest[-1] - first), result.logits[0]


def measure(model: Any, case: str, cache: str, tokens: int, turns: int) -> Figures:
    batch, length = map(int, case.split("x"))
    options = {"max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    if cache != "dynamic":
        options |= {"cache_implementation": "static", "disable_compile": cache == "static"}
        options |= {"max_cache_len": length + tokens}
    best: dict[str, float] = {}
    for turn in range(turns + 1):  # the first one compiles
        inputs, logits = prompts(model, batch, length - turn * tokens), {}
        for name in NAME, "sdpa":
            model.set_attn_implementation(name)
            prefill, decode, logits[name] = generate(model, inputs, **options)
            if turn:
                rates = {"prefill": prefill, "decode": decode, "again": generate(model, inputs, **options)[1]}
                best |= {f"{name}_{x}": max(rate, best.get(f"{name}_{x}", 0)) for x, rate in rates.items()}
        if not (error := float((logits[NAME] - logits["sdpa"]).norm() / logits["sdpa"].norm())) < MOST_LOGIT_ERROR:
            raise WrongResultError(f"the logits differ from sdpa's by {error:.2f} of their norm")
    gains = {f"{x}_gain": best[f"{NAME}_{x}"] / best[f"sdpa_{x}"] for x in ("prefill", "decode", "again")}
    return best | gains | {"logit_error": error}


@click.command(cls=Script, help=__doc__)
@target_option
@click.option("--case", "cases", multiple=True, metavar="BxN", help="B prompts of up to N tokens, such as 8x4096.")
@click.option(
    "--cache",
    "caches",
    type=click.Choice(["dynamic", "static", "compiled"]),
    multiple=True,
    default=["dynamic"],
    help="compiled is a static cache with torch.compile and CUDA graphs, which takes minutes to start.",
)
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]))
@click.option("--layers", type=click.IntRange(1), help="Fewer than the model has, for a quick look.")
@click.option("--tokens", type=click.IntRange(2), default=32, show_default=True, help="New tokens for each prompt.")
@click.option("--turns", type=click.IntRange(1), default=2, show_default=True)
@json_option
def main(
    target: str | None,
    cases: tuple[str, ...],
    caches: tuple[str, ...],
    dtype: str | None,
    layers: int | None,
    tokens: int,
    turns: int,
    as_json: bool,
) -> None:
    place = open_target(target)
    device, report = "cpu" if place.is_host else "cuda", Report(place, as_json)
    model = build_model(device, dtype or DTYPES[device], layers)
    for cache in caches:
        for case in cases or CASES[device]:
            report.add(f"{cache}/{case}", partial(measure, model, case, cache, tokens, turns))
    report.finish(**{f"{x}_gain": report.mean(f"{x}_gain") for x in ("prefill", "decode", "again")})


if __name__ == "__main__":
    main()
