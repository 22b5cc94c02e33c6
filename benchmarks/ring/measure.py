"""Checks and times one case's share of a ring, in turns with one device's call on the whole."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxflash
from benchmarks.core.cases import TOKENS, Attention
from benchmarks.core.errors import LIMITS, RESULTS
from benchmarks.core.timing import Entry, take_turns
from benchmarks.dense.cases import Case
from benchmarks.dense.contenders import JAXFLASH
from benchmarks.ring import share
from benchmarks.ring.traffic import bytes_sent


def forward(attention: Attention, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    return (attention(*arrays[:3]),)


def training(attention: Attention, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    output, pullback = jax.vjp(attention, *arrays[:3])
    return output, *pullback(arrays[3])


def _inputs(case: Case) -> tuple[list[jax.Array], list[jax.Array], jax.Array]:
    """The device's tokens and cotangent, the whole sequence's, and a cotangent for the check."""
    drawn = replace(case, length=case.length // share.DEVICES).inputs()
    own = [drawn[name] for name in (*TOKENS, "cotangent")]
    return own, list(map(share.whole_sequence, own)), share.whole_sequence(own[3], alone=True)


@jax.jit
def _errors(own: tuple[jax.Array, ...], whole: tuple[jax.Array, ...]) -> list[jax.Array]:
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), (own, share.own_results(whole)))
    return [jnp.linalg.norm(x - y) / jnp.linalg.norm(y) for x, y in zip(*wide, strict=True)]


def measure(case: Case, rounds: int, round_seconds: float) -> dict[str, Any]:
    device = jax.devices()[0]
    own, whole, lone_cotangent = jax.jit(partial(_inputs, case))()
    single = jax.jit(partial(training, partial(jaxflash.dot_product_attention, is_causal=True)))
    calls = {
        "single_device": partial(single, *whole),
        "ring": partial(jax.jit(partial(training, share.attend)), *own),
        "ring_forward": partial(jax.jit(partial(forward, share.attend)), *own),
    }
    found = _errors(calls["ring"](), single(*whole[:3], lone_cotangent))
    errors = dict(zip(RESULTS, map(float, found), strict=True))
    if not all(error <= LIMITS[case.dtype] for error in errors.values()):
        raise RuntimeError(f"the ring's share has wrong results, with relative errors {errors}")
    jax.block_until_ready(calls["ring_forward"]())

    entries = [Entry(JAXFLASH, name, call=call) for name, call in calls.items()]
    take_turns(entries, device, rounds, round_seconds)
    if failures := [entry.result["failure"] for entry in entries if "failure" in entry.result]:
        raise RuntimeError("\n".join(failures))
    return {
        "case": asdict(case),
        "device": device.device_kind,
        "jax": jax.__version__,
        "errors": errors,
        "flops": case.flops("training"),
        "seconds": {entry.mode: entry.result["seconds"] for entry in entries},
        "rounds": {entry.mode: entry.result["rounds"] for entry in entries},
        "bytes": {"ring": bytes_sent(training, *own), "ring_forward": bytes_sent(forward, *own)},
    }
