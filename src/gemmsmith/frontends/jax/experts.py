"""The steps of `runtime/experts.py` on JAX's arrays. They multiply nothing, so XLA computes them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp


def sort_by_expert(ids: Any, groups: int, max_sms: int | None) -> tuple[Any, ...]:
    flat = jnp.where((ids >= 0) & (ids < groups), ids, groups).ravel()
    order = jnp.argsort(flat, stable=True).astype(jnp.int32)
    choices = jnp.where(flat[order] < groups, order, -1)
    rows = jnp.where(flat < groups, jnp.argsort(order).astype(jnp.int32), -1).reshape(ids.shape)
    offsets = jnp.searchsorted(flat[order], jnp.arange(groups), side="right")
    return offsets, choices // max(1, ids.shape[1]), rows, choices


def route(logits: Any, top: int, renormalize: bool, max_sms: int | None) -> tuple[Any, ...]:
    chosen, ids = jax.lax.top_k(logits := logits.astype(jnp.float32), top)
    if renormalize:
        return ids, jax.nn.softmax(chosen)
    return ids, jnp.take_along_axis(jax.nn.softmax(logits), ids, 1)
