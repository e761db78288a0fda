"""The forward passes of Hugging Face's stacked experts, around a grouped product that a subclass supplies."""

from __future__ import annotations

from typing import Any

import torch

from nybble.pytorch.permutation import moe_permute, moe_unpermute

Tensor = torch.Tensor


class RoutedExperts:
    """Those that transformers marks with `use_experts_implementation`, which sets the attributes that are read here."""

    def _routed(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen = top_k_index.flatten().long()
        m_splits = chosen.new_zeros(len(self.down_proj)).scatter_add(0, chosen, torch.ones_like(chosen))
        rows, row_id_map = moe_permute(hidden_states, top_k_index, map_type="index")
        rows = self._project("gate_up_proj" if self.has_gate else "up_proj", rows, m_splits, self.is_transposed)
        rows = self._apply_gate(rows) if self.has_gate else self.act_fn(rows)
        rows = self._project("down_proj", rows, m_splits, self.is_transposed)
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, chosen.sort().values)
        return moe_unpermute(rows, row_id_map, top_k_weights, map_type="index").to(hidden_states.dtype)


class EvenExperts:
    """Llama 4's, whose input holds as many rows for each expert, already in order."""

    def _routed(self: Any, hidden_states: Tensor) -> Tensor:
        rows, experts = hidden_states.flatten(0, -2), len(self.down_proj)
        m_splits = torch.full((experts,), len(rows) // experts, device="cpu")
        gate, up = self._project("gate_up_proj", rows, m_splits, is_transposed=True).chunk(2, dim=-1)
        return self._project("down_proj", up * self.act_fn(gate), m_splits, is_transposed=True)  # type: ignore[no-any-return]
