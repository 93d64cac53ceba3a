"""A stand-in for FBGEMM's module with `managed_cached` tables, which needs a real GPU.

It keeps FBGEMM's layout and rules: a set-associative cache keyed by a row's place among all tables,
filled by each forward pass, and written back only on eviction or `flush`. Rows that find no slot
are used in unified memory. The arithmetic is that of a real module, on rows copied in and out.
"""

from itertools import accumulate

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

_SETS, _WAYS = 3, 2


def lxu_cache_lookup(keys, state, invalid_index):
    found = state[keys % _SETS] == keys[:, None]
    slots = keys % _SETS * _WAYS + found.byte().argmax(1)
    return torch.where(found.any(1) & (keys != invalid_index), slots, -1).int()


class CachingModule:
    def __init__(self, embedding_specs, feature_table_map, device, **arguments):
        assert {spec[2] for spec in embedding_specs} == {EmbeddingLocation.MANAGED_CACHING}
        where = EmbeddingLocation.HOST, ComputeDevice.CPU
        if device.type == "cuda":
            where = EmbeddingLocation.DEVICE, ComputeDevice.CUDA
        self._real = SplitTableBatchedEmbeddingBagsCodegen(
            [(*spec[:2], *where) for spec in embedding_specs],
            feature_table_map,
            device=device,
            **arguments,
        )
        self._sizes, width = [spec[0] for spec in embedding_specs], embedding_specs[0][1]
        *firsts, self.total_cache_hash_size = [0, *accumulate(self._sizes)]
        firsts = [*(firsts[table] for table in feature_table_map), self.total_cache_hash_size]
        self.cache_hash_size_cumsum = torch.tensor(firsts, device=device)
        self.lxu_cache_state = torch.full((_SETS, _WAYS), -1, device=device)
        self.lxu_cache_weights = torch.full((_SETS * _WAYS, width), torch.nan, device=device)
        self._unified = torch.zeros(self.total_cache_hash_size, width, device=device)
        self._used, self._time = [0] * (_SETS * _WAYS), 0

    def __getattr__(self, name):
        return getattr(self._real, name)

    def split_embedding_weights(self):
        return self._unified.split(self._sizes)

    def flush(self):
        for slot, key in enumerate(self.lxu_cache_state.flatten().tolist()):
            if key >= 0:
                self._unified[key] = self.lxu_cache_weights[slot]

    def reset_cache_states(self):
        self.lxu_cache_state.fill_(-1)

    def __call__(self, ids, offsets, weights):
        counts = offsets.diff().view(len(self.cache_hash_size_cumsum) - 1, -1).sum(1)
        keys = (ids + self.cache_hash_size_cumsum[:-1].repeat_interleave(counts)).unique()
        self._populate(keys.tolist())
        slots = lxu_cache_lookup(keys, self.lxu_cache_state, -1).tolist()
        working = [row for table in self._real.split_embedding_weights() for row in table]
        # Backward writes where forward found each row.
        pairs = [
            (working[key], self._unified[key] if slot < 0 else self.lxu_cache_weights[slot])
            for key, slot in zip(keys.tolist(), slots, strict=True)
        ]
        for copy, home in pairs:
            copy.data.copy_(home)
        output = self._real(ids, offsets, weights)

        def update(grad):
            output.backward(grad)
            for copy, home in pairs:
                home.copy_(copy)

        result = output.detach().requires_grad_()
        result.register_hook(update)
        return result

    def _populate(self, keys):
        self._time += 1
        state = self.lxu_cache_state.view(-1)
        held = state.tolist()
        for key in set(keys) & set(held):
            self._used[held.index(key)] = self._time
        for key in sorted(set(keys) - set(held)):
            first = key % _SETS * _WAYS
            slot = min(range(first, first + _WAYS), key=self._used.__getitem__)
            if self._used[slot] < self._time:
                if held[slot] >= 0:
                    self._unified[held[slot]] = self.lxu_cache_weights[slot]
                state[slot], self._used[slot] = key, self._time
                self.lxu_cache_weights[slot] = self._unified[key]
