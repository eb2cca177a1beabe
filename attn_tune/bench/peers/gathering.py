"""Contiguous PyTorch tensors from inputs in any layout, for kernels that cannot read pages."""

import numpy as np
import torch

from attn_tune.bench.peers.contract import Inputs
from attn_tune.problem.inputs import indptr
from attn_tune.problem.workload import Workload

QKV = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
_Index = tuple[torch.Tensor, ...]


class Gatherer:
    """Works out the indices once for a workload, and gathers each copy of its inputs once for all back ends.

    Keys that a window hides from every query are left out.
    """

    def __init__(self, workload: Workload) -> None:
        self.workload, self.kv_lens = workload, workload.kv_lens
        if workload.window is not None:
            self.kv_lens = np.minimum(workload.kv_lens, workload.window + workload.q_lens - 1)
        self.shapes: dict[tuple[int, int], list[int]] = {}  # The sequences, by their counts of queries and keys.
        for sequence, (q_len, kv_len) in enumerate(zip(workload.q_lens, self.kv_lens, strict=True)):
            self.shapes.setdefault((int(q_len), int(kv_len)), []).append(sequence)
        self.query_rows: list[torch.Tensor] = []  # For each shape, its rows of the packed queries: [sequences, q_len].
        self._shape_keys: list[_Index] = []
        self._all_keys: _Index = ()
        # By the id of the inputs, which are held so that no others take it.
        self._by_shape: dict[int, tuple[Inputs, list[QKV]]] = {}
        self._packed: dict[int, tuple[Inputs, QKV]] = {}

    def packed(self, inputs: Inputs) -> QKV:
        """As `[all tokens, heads, dim]`."""
        if id(inputs) not in self._packed:
            q, k, v = self._tensors(inputs)
            self._packed[id(inputs)] = inputs, (q, k[self._all_keys].contiguous(), v[self._all_keys].contiguous())
        return self._packed[id(inputs)][1]

    def by_shape(self, inputs: Inputs) -> list[QKV]:
        """For each shape, as `[sequences, heads, tokens, dim]`."""
        if id(inputs) not in self._by_shape:
            q, k, v = self._tensors(inputs)
            batches = [
                (_heads_first(q[rows]), _heads_first(k[keys]), _heads_first(v[keys]))
                for rows, keys in zip(self.query_rows, self._shape_keys, strict=True)
            ]
            self._by_shape[id(inputs)] = inputs, batches
        return self._by_shape[id(inputs)][1]

    def _tensors(self, inputs: Inputs) -> QKV:
        """With heads and columns as the last two axes."""
        q, k, v = (torch.from_dlpack(inputs[name]) for name in "qkv")
        if not self._all_keys:
            self._make_indices(inputs, q.device)
        if self.workload.spec.kv_layout == "HND":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        return q.flatten(0, -3), k, v

    def _make_indices(self, inputs: Inputs, device: torch.device) -> None:
        q_starts, kv_starts = indptr(self.workload.q_lens), indptr(self.kv_lens)

        def upload(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(device, torch.int64)

        self._all_keys = tuple(map(upload, self._key_slots(inputs)))
        for (q_len, kv_len), members in self.shapes.items():
            self.query_rows.append(upload(q_starts[members, None] + np.arange(q_len)))
            keys = upload(kv_starts[members, None] + np.arange(kv_len))
            self._shape_keys.append(tuple(axis[keys] for axis in self._all_keys))

    def _key_slots(self, inputs: Inputs) -> list[np.ndarray]:
        """Where each key lies, along each of the cache's leading axes."""
        workload, spec, lens = self.workload, self.workload.spec, self.kv_lens
        sequences = np.repeat(np.arange(len(lens)), lens)
        positions = np.arange(lens.sum()) + (workload.kv_lens - np.cumsum(lens))[sequences]
        if spec.paged:
            page_table = torch.from_dlpack(inputs["page_table"]).cpu().numpy()
            return [page_table[sequences, positions // spec.page_size], positions % spec.page_size]
        return [indptr(workload.kv_lens)[sequences] + positions] if spec.layout == "ragged" else [sequences, positions]


def _heads_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(1, 2).contiguous()
