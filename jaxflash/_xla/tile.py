"""The rules of attention in plain JAX, for one tile of queries and keys.

Arrays within a tile broadcast to `[..., N, T, S]`. csrc/core states the same rules for the kernels.
"""

import functools

import jax
import jax.numpy as jnp

from jaxflash._core import dropout, remainders
from jaxflash._core.operands import Arrays, Options, is_captured, layout_of, real_type
from jaxflash._xla import pairs
from jaxflash._xla.score import rounded, score_rule
from jaxflash._xla.tiling import Place
from jaxflash._xla.visibility import Visibility


@jax.custom_jvp
def _shift_sinks(sinks: jax.Array, shift: jax.Array) -> jax.Array:
    """`sinks - shift`, which is zero where an infinite sink is the shift."""
    return jnp.where(sinks != shift, sinks - shift, 0)


_shift_sinks.defjvp(lambda primals, tangents: (_shift_sinks(*primals), tangents[0] - tangents[1]))


def _or_none(part: Arrays, maximum: str) -> jax.Array:
    return jnp.where(part["row_sum"] == 0, -jnp.inf, part[maximum])


def merge(first: Arrays, second: Arrays) -> Arrays:
    """`Tile.partial_softmax` over the keys of two tiles. Zeros stand for no keys."""
    parts = (first, second)
    maxima = [_or_none(part, "row_max") for part in parts]
    row_max = jnp.maximum(*maxima)
    row_max = jnp.where(row_max == -jnp.inf, 0, row_max)
    old, new = (jnp.exp(_shift_sinks(own, row_max)) for own in maxima)
    merged = {"row_max": row_max, "row_sum": first["row_sum"] * old + second["row_sum"] * new}
    if "weighted" in first:
        old, new = old.mT[..., None], new.mT[..., None]
        merged["weighted"] = first["weighted"] * old + second["weighted"] * new
    if "max_logits" in first:
        merged["max_logits"] = jnp.maximum(*(_or_none(part, "max_logits") for part in parts))
    return merged


class Tile(Visibility):
    """`arrays` has the tile's slices. Tokens that are not live, like padding, reach no sum."""

    def __init__(
        self, arrays: Arrays, options: Options, place: Place, renormalizes: bool = False
    ) -> None:
        query = arrays["query"]
        super().__init__(arrays, options, place, query.ndim)
        self.real, self.renormalizes = real_type(query.dtype), renormalizes
        self.arrays = {
            name: array.astype(self.real)
            if layout_of(name).differentiable and not is_captured(name)
            else array
            for name, array in arrays.items()
        }
        if "output_remainder" in arrays:
            output, remainder = arrays["output"], arrays["output_remainder"]
            self.arrays["output"] = remainders.restore_output(output, remainder)
        # Narrow inputs lose nothing in the faster matrix products.
        precisions = {"float8_e4m3fn": "default", "bfloat16": "default", "float16": "high"}
        self.precision = precisions.get(query.dtype.name, "highest")
        # For each side's tokens, NaN where one was cleared, and zero elsewhere.
        self.poison = {side: jnp.zeros((), self.real) for side in "TS"}
        if "query_segments" in arrays:
            self._clear_nonfinite_tokens()

    def partial_softmax(self) -> Arrays:
        """Each row's maximum with and without its sink, and its weights' two sums."""
        logits, sinks = self._logits(), self._sinks()
        max_logits = jnp.max(logits, -1, keepdims=True, initial=-jnp.inf)
        row_max = jnp.maximum(max_logits, sinks)
        row_max = jnp.where(row_max == -jnp.inf, 0, row_max)
        weights = jnp.exp(logits - row_max)
        row_sum = jnp.sum(weights, -1, keepdims=True) + jnp.exp(_shift_sinks(sinks, row_max))
        weighted = self._weigh_values(weights)
        if "value_descales" in self.arrays:
            weighted *= self._by_query_head(self.arrays["value_descales"])[..., None, :, None]
        rows = {"row_max": row_max, "row_sum": row_sum, "max_logits": max_logits}
        return {name: array[..., 0] for name, array in rows.items()} | {"weighted": weighted}

    # Derivatives hold the final log-sum-exp fixed. With p = exp(logits - lse), let u be
    # p @ values and z p's sum. Then d(lse) = dz and d(output) = du - output * dz, which is also
    # right when the tile has only some of the keys that `output` and `lse` cover.

    def output_and_sum(self) -> tuple[jax.Array, jax.Array]:
        logits = self._logits()
        exponents = logits - self._softmax_shift() - self._operand("lse_remainder")
        if self.renormalizes:
            exponents -= self._log_row_sum(jax.lax.stop_gradient(exponents))
        # A hidden key stays so beside a log-sum-exp of NaN.
        probabilities = jnp.exp(jnp.where(logits == -jnp.inf, -jnp.inf, exponents))
        return self._weigh_values(probabilities), jnp.sum(probabilities, -1) + self.sink_share()

    def sink_share(self) -> jax.Array:
        """The sink's probability, `[..., N, T]`."""
        exponents = _shift_sinks(self._sinks(), self._softmax_shift())
        exponents -= self._operand("lse_remainder")
        exponents += self.poison["T"]
        return jnp.exp(jnp.where(self.live_queries, exponents, -jnp.inf))[..., 0]

    def tangents(self, weighted_tangent: jax.Array, sum_tangent: jax.Array) -> Arrays:
        output = self._clean(self.arrays["output"])
        output_tangent = weighted_tangent - output * jnp.swapaxes(sum_tangent, -1, -2)[..., None]
        return {"output_tangent": output_tangent, "lse_tangent": sum_tangent}

    def cotangents(self) -> tuple[jax.Array, jax.Array]:
        """Those of `output_and_sum`."""
        weighted = self._clean(self.arrays["output_cotangent"])
        total = -jnp.swapaxes(jnp.sum(weighted * self._clean(self.arrays["output"]), -1), -1, -2)
        if "lse_cotangent" in self.arrays:
            live = self.live_queries[..., 0] & (self.arrays["lse"] != -jnp.inf)
            total += jnp.where(live, self.arrays["lse_cotangent"], 0)
        return weighted, total

    def _log_row_sum(self, exponents: jax.Array) -> jax.Array:
        """The logarithm of a row's total probability, which is zero but for rounding."""
        of_sink = jnp.log(jax.lax.stop_gradient(self.sink_share()))[..., None]
        excess = jnp.logaddexp(jax.nn.logsumexp(exponents, -1, keepdims=True), of_sink)
        return jnp.where(jnp.isfinite(excess), excess, 0)

    def _clear_nonfinite_tokens(self) -> None:
        """Zeroes what is not finite, which a weight of zero would not keep from other segments.

        The queries that hold or see such a token get NaN through their logits instead.
        """
        for name, array in self.arrays.items():
            # The output meets only its own query.
            if not layout_of(name).has_head_dim or name in ("output", "output_remainder"):
                continue
            is_finite, side = jnp.isfinite(array), layout_of(name).axes[0]
            self.arrays[name] = jnp.where(is_finite, array, 0)
            spoiled = ~jnp.all(is_finite, -1)
            spoiled = spoiled if side == "T" else self._by_query_head(spoiled)
            spoiled = self._spread(spoiled.mT, "N" + side)
            self.poison[side] = jnp.where(spoiled, jnp.nan, self.poison[side])

    def _operand(self, name: str) -> jax.Array:
        if layout_of(name).axes == "K":
            return self._spread(self._by_query_head(self.arrays[name]), "N")
        return super()._operand(name)

    def _optional(self, name: str) -> jax.Array | None:
        return self._operand(name) if name in self.arrays else None

    def _by_query_head(self, array: jax.Array) -> jax.Array:
        """From `[..., K]` to `[..., N]`."""
        *batch, key_heads = array.shape
        heads = self.arrays["query"].shape[-2]
        grouped = jnp.broadcast_to(array[..., None], (*batch, key_heads, heads // key_heads))
        return grouped.reshape(*batch, heads)

    def _clean(self, tokens: jax.Array) -> jax.Array:
        """Zeroes the padded queries of `[..., T, N, head size]`."""
        return jnp.where(jnp.swapaxes(self.live_queries, -3, -2), tokens, 0)

    def _clean_keys(self, tokens: jax.Array) -> jax.Array:
        return jnp.where(jnp.swapaxes(self.live_keys, -3, -1), tokens, 0)

    def _sinks(self) -> jax.Array:
        """They count in each query's first tile alone."""
        if "sinks" not in self.arrays:
            return jnp.full((1,) * self.rank, -jnp.inf, self.real)
        if self.place.is_first is True:
            return self._operand("sinks")
        counts = self.place.is_first & (self.queries >= self.place.queries.first_live)
        return jnp.where(counts, self._operand("sinks"), -jnp.inf)

    def _softmax_shift(self) -> jax.Array:
        lse = self._operand("lse")
        return jnp.where(self.live_queries & (lse != -jnp.inf), lse, 0)

    def _logits(self) -> jax.Array:
        query, key = self._clean(self.arrays["query"]), self._clean_keys(self.arrays["key"])
        *batch, queries, heads, head_size = query.shape
        keys, key_heads = key.shape[-3:-1]
        query = query.reshape(*batch, queries, key_heads, heads // key_heads, head_size)
        products = jnp.einsum("...tkgh,...skh->...kgts", query, key, precision=self.precision)
        products, visible = products.reshape(*batch, heads, queries, keys), self.visible()
        if "query_segments" in self.arrays:
            # Products across segments may overflow, and would spoil the derivatives below.
            products = jnp.where(visible, products + self.poison["T"] + self.poison["S"], 0)
        distances = functools.partial(self._distances, self.real)
        logits = score_rule(products, self.options, self._optional, distances)
        if mod := self.options.score_mod:
            visible &= logits != -jnp.inf  # What a bias hides stays hidden.
            logits = rounded(pairs.score(mod, self.arrays, self._indices(), logits, visible))
            if "query_segments" in self.arrays:  # The function may have dropped it.
                logits += self.poison["T"] + self.poison["S"]
        return jnp.where(visible, logits, -jnp.inf)

    def _weigh_values(self, weights: jax.Array) -> jax.Array:
        if "dropout_seeds" in self.arrays:
            rate = self.options.dropout_rate
            keeps = dropout.keeps(self.arrays["dropout_seeds"], self.queries, self.keys, rate)
            weights = jnp.where(keeps, weights / (1 - rate), 0)
        value = self._clean_keys(self.arrays["value"])
        *batch, heads, queries, keys = weights.shape
        key_heads, value_size = value.shape[-2:]
        weights = weights.reshape(*batch, key_heads, heads // key_heads, queries, keys)
        weighted = jnp.einsum("...kgts,...skv->...tkgv", weights, value, precision=self.precision)
        return self._clean(weighted.reshape(*batch, queries, heads, value_size))
