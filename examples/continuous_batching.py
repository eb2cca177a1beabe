"""Continuous batching under one CUDA graph: requests come and go, and prompts share each step with decoding.

A step always has TOKENS rows and SEATS sequences, padded. Which rows belong to whom, and how long each sequence is, are
numbers on the device, so the graph is captured once. Without a GPU the same step runs eagerly on the CPU.

    python examples/continuous_batching.py
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import attn_tune as at

TOKENS, SEATS, PAGE_SIZE, PAGES_EACH = 32, 4, 16, 8
LAYERS, HEADS, KV_HEADS, DIM, VOCABULARY = 2, 4, 2, 64, 256
ROPE = at.Rope(base=10000.0)
# What the host tells the device before a step: each field's length, and the value that pads it.
FIELDS = {
    "tokens": (TOKENS, 0),
    "positions": (TOKENS, 0),
    "slots": (TOKENS, -1),  # append_kv skips it
    "q_lens": (SEATS, 0),
    "kv_lens": (SEATS, 0),
    "page_table": (SEATS * PAGES_EACH, 0),
}


class Model(nn.Module):
    """A toy with random weights: attention layers and nothing between them."""

    def __init__(self) -> None:
        super().__init__()
        width = HEADS * DIM
        self.embedding, self.norm, self.head = (
            nn.Embedding(VOCABULARY, width),
            nn.RMSNorm(width),
            nn.Linear(width, VOCABULARY),
        )
        self.qkv = nn.ModuleList(nn.Linear(width, (HEADS + 2 * KV_HEADS) * DIM) for _ in range(LAYERS))
        self.out = nn.ModuleList(nn.Linear(width, width) for _ in range(LAYERS))

    def forward(self, tokens: Tensor, attend: Callable[[int, Tensor], Tensor]) -> Tensor:
        x = self.embedding(tokens)
        for layer in range(LAYERS):
            x = self.norm(x + 8 * self.out[layer](attend(layer, self.qkv[layer](x)).flatten(1)))
        return self.head(x)


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then what was generated
    length: int  # at which it is finished
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Engine:
    def __init__(self, model: Model) -> None:
        self.model, like = model, model.head.weight
        self.cache = like.new_empty(LAYERS, 2, SEATS * PAGES_EACH, PAGE_SIZE, KV_HEADS, DIM)
        self.free_pages = list(range(SEATS * PAGES_EACH))
        self.inputs = self._packed({}).to(like.device)
        self.step = captured(self._step) if like.is_cuda else self._step

    @staticmethod
    def _packed(values: dict[str, list[int]]) -> Tensor:
        """All fields in one tensor, so that one copy brings them to the device."""
        padded = ((values.get(name, []) + [padding] * length)[:length] for name, (length, padding) in FIELDS.items())
        return torch.tensor([value for part in padded for value in part])

    def _step(self) -> Tensor:
        """The next token of each seat."""
        tokens, positions, slots, q_lens, kv_lens, table = self.inputs.split([length for length, _ in FIELDS.values()])
        q_indptr = nn.functional.pad(q_lens.cumsum(0), (1, 0))

        def attend(layer: int, qkv: Tensor) -> Tensor:
            k_pages, v_pages = self.cache[layer]
            cache = {"k_pages": k_pages, "v_pages": v_pages, "slots": slots}
            q, _, _ = at.split_qkv(qkv, HEADS, KV_HEADS, rope=ROPE, positions=positions, **cache)
            return at.paged_attention(q, k_pages, v_pages, table.view(SEATS, -1), kv_lens, q_indptr, causal=True)

        return self.model(tokens, attend).argmax(-1)[(q_indptr[1:] - 1).clamp(min=0)]

    def _schedule(self, running: list[Request]) -> dict[str, list[int]]:
        """Each request gets a row, and prompts take what is left, oldest first."""
        values: dict[str, list[int]] = {name: [] for name in FIELDS}
        for seat, request in enumerate(running):
            room = TOKENS - len(values["tokens"]) - (len(running) - seat - 1)
            new = range(request.cached, min(len(request.tokens), request.cached + room))
            while len(request.pages) * PAGE_SIZE < new.stop:
                request.pages.append(self.free_pages.pop())
            values["tokens"] += request.tokens[new.start : new.stop]
            values["positions"] += new
            values["slots"] += [request.pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in new]
            values["q_lens"].append(len(new))
            values["kv_lens"].append(new.stop)
            values["page_table"] += request.pages + [0] * (PAGES_EACH - len(request.pages))
            request.cached = new.stop
        return values

    def serve(self, requests: list[Request]) -> int:
        """Finishes them all, and returns the number of steps."""
        waiting, steps = deque(requests), 0
        running: list[Request] = []
        while waiting or running:
            while waiting and len(running) < SEATS:
                running.append(waiting.popleft())
            self.inputs.copy_(self._packed(self._schedule(running)))
            for request, token in zip(running, self.step().tolist(), strict=False):
                if request.cached == len(request.tokens):  # else more of its prompt is to come
                    request.tokens.append(token)
                if len(request.tokens) == request.length:
                    self.free_pages += request.pages
            running, steps = [request for request in running if len(request.tokens) < request.length], steps + 1
        return steps


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    step()  # loads the kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def attend_plainly(layer: int, qkv: Tensor) -> Tensor:
    """One whole sequence in PyTorch alone, to check the engine against."""
    x = qkv.view(len(qkv), -1, DIM).transpose(0, 1)
    angles = torch.arange(len(qkv))[:, None] * torch.from_numpy(ROPE.table(DIM))
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles).to(x.device, torch.complex64)
    q, k, _ = torch.cat([turned.real, turned.imag], -1).split([HEADS, KV_HEADS, KV_HEADS])
    out = nn.functional.scaled_dot_product_attention(q, k, x[-KV_HEADS:], is_causal=True, enable_gqa=True)
    return out.transpose(0, 1)


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, sizes = Model().to(device), torch.randint(1, PAGE_SIZE * PAGES_EACH // 2, (10, 2)).tolist()
    requests = [Request(torch.randint(VOCABULARY, (prompt,)).tolist(), prompt + new) for prompt, new in sizes]
    steps = Engine(model).serve(requests)
    for request, (prompt, _) in zip(requests, sizes, strict=True):
        alone = model(torch.tensor(request.tokens[:-1], device=device), attend_plainly).argmax(-1)
        assert request.tokens[prompt:] == alone[prompt - 1 :].tolist()
    print(f"{len(requests)} requests in {steps} steps on {device}; each got the tokens that it gets alone")


if __name__ == "__main__":
    main()
