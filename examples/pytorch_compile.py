"""A transformer block with the drop-in scaled_dot_product_attention, compiled as one graph.

On a GPU, "reduce-overhead" also replays it as a CUDA graph.

    python examples/pytorch_compile.py
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from attn_tune.integrations.torch import scaled_dot_product_attention

HEADS, KV_HEADS, DIM = 4, 2, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(HEADS * DIM, (HEADS + 2 * KV_HEADS) * DIM), nn.Linear(HEADS * DIM, HEADS * DIM)

    def forward(self, x: Tensor, attend: Callable[..., Tensor] = scaled_dot_product_attention) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, DIM)).transpose(1, 2).split([HEADS, KV_HEADS, KV_HEADS], 1)
        return self.out(attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2))


@torch.inference_mode()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block = Block().to(device)
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for x in torch.randn(3, 2, 100, HEADS * DIM, device=device):
        torch.testing.assert_close(compiled(x), block(x, nn.functional.scaled_dot_product_attention), atol=1e-4, rtol=0)
    print(f"the compiled block agrees with PyTorch's attention on {device}")


if __name__ == "__main__":
    main()
