"""How to call jaxflash and each peer. The package itself never calls a peer."""

from dataclasses import replace
from functools import partial
from typing import Literal

import jax

import jaxflash
from benchmarks.core.cases import FP8, Arrays
from benchmarks.core.contender import OURS, PLAIN, Contender, Tensor, Tensors
from benchmarks.dense import flex, functions
from benchmarks.dense.cases import Case


def _descale(case: Case, arrays: Tensors) -> tuple[Tensor, Tensor, Tensor] | None:
    if case.dtype != FP8:
        return None
    return arrays["query_descale"], arrays["key_descale"], arrays["value_descale"]


def _jaxflash(case: Case, arrays: Arrays, *tokens: jax.Array) -> jax.Array:
    query, key, value = tokens
    attend = partial(
        jaxflash.dot_product_attention,
        bias=arrays.get("bias"),
        mask=arrays.get("mask"),
        is_causal=case.is_causal,
        local_window_size=None if case.window is None else (case.window, 0),
        implementation=case.implementation,
        softcap=case.softcap,
        dropout_rate=case.dropout_rate,
        deterministic_backward=case.deterministic_backward,
        batch_invariant=case.batch_invariant,
        return_max_logits=case.return_max_logits,
        descale=_descale(case, arrays),
        segment_ids=arrays.get("segment_ids"),
        alibi_slopes=arrays.get("alibi_slopes"),
        sinks=arrays.get("sinks"),
        dropout_key=arrays.get("dropout_key"),
    )
    return attend(query, key, value, **functions.options_for(case, arrays))


def _plain(case: Case, arrays: Arrays, *tokens: jax.Array) -> jax.Array:
    return _jaxflash(case.without_options(), arrays if case.as_functions else {}, *tokens)


def _jax_nn(
    implementation: Literal["xla", "cudnn"], case: Case, arrays: Arrays, *tokens: jax.Array
) -> jax.Array:
    query, key, value = tokens
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        bias=arrays.get("bias"),
        mask=arrays.get("mask", arrays.get("document_mask")),
        is_causal=case.is_causal,
        local_window_size=None if case.window is None else (case.window, 0),
        implementation=implementation,
    )


def _unfused(case: Case, arrays: Arrays, *tokens: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest" if case.dtype == "float32" else None):
        return _jax_nn("xla", case, arrays, *tokens)


def _fa3_jax(case: Case, arrays: Arrays, *tokens: jax.Array) -> jax.Array:
    from flash_attn3_jax import flash_mha, flash_mha_varlen

    if not case.documents:
        window = (-1, -1) if case.window is None else (case.window, 0)
        return flash_mha(*tokens, is_causal=case.is_causal, window_size=window)
    output = flash_mha_varlen(
        *(array.reshape(-1, *array.shape[2:]) for array in tokens),
        cu_seqlens_q=arrays["offsets"],
        cu_seqlens_k=arrays["offsets"],
        max_seqlen_q=max(case.documents),
        max_seqlen_k=max(case.documents),
        is_causal=case.is_causal,
    )
    return output.reshape(tokens[0].shape)


def _fa3_full(case: Case, arrays: Arrays, *tokens: jax.Array) -> jax.Array:
    from dew_flash_attn import flash_mha

    return flash_mha(*tokens, is_causal=case.is_causal)


def _fa3(case: Case, arrays: Tensors, *tokens: Tensor) -> Tensor:
    from fa3_fwd_interface import flash_attn_func, flash_attn_varlen_func

    if not case.documents:
        q, k, v = _descale(case, arrays) or (None,) * 3
        return flash_attn_func(
            *tokens, causal=case.is_causal, q_descale=q, k_descale=k, v_descale=v
        )
    output = flash_attn_varlen_func(
        *(array.flatten(0, 1) for array in tokens),
        cu_seqlens_q=arrays["offsets"],
        cu_seqlens_k=arrays["offsets"],
        max_seqlen_q=max(case.documents),
        max_seqlen_k=max(case.documents),
        causal=case.is_causal,
    )
    return output.reshape(tokens[0].shape)


def _torch(backend: str, case: Case, arrays: Tensors, *tokens: Tensor) -> Tensor:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    with sdpa_kernel(getattr(SDPBackend, backend)):
        return scaled_dot_product_attention(
            *(array.transpose(1, 2) for array in tokens),
            is_causal=case.is_causal,
            enable_gqa=case.group > 1,
        ).transpose(1, 2)


def _on_tensor_cores(
    case: Case, platform: str, dtypes: tuple[str, ...] = ("bfloat16", "float16")
) -> bool:
    is_plain = case == case.without_options() and case.implementation is None
    return platform == "gpu" and case.dtype in dtypes and is_plain


def _fa3_takes(case: Case, platform: str) -> bool:
    """Its package is built without windows and float16."""
    is_dense = not (case.window or case.mask or case.bias)
    return _on_tensor_cores(case, platform, ("bfloat16", FP8)) and is_dense


def _cudnn_takes(case: Case, platform: str) -> bool:
    return _on_tensor_cores(case, platform) and case.head_size == case.value_size  # as jax.nn asks


def _fa3_full_takes(case: Case, platform: str) -> bool:
    """Where the other builds of it have no backward pass."""
    return _torch_takes(case, platform) and case.head_size == case.value_size > 128


def _torch_takes(case: Case, platform: str) -> bool:
    is_dense = not (case.window or case.documents or case.mask or case.bias)
    return _on_tensor_cores(case, platform) and is_dense


def _fa2_takes(case: Case, platform: str) -> bool:
    case = replace(case, implementation=None)  # It alone is a peer of the portable kernels.
    return _torch_takes(case, platform) and case.head_size == case.value_size


def _unfused_takes(case: Case, platform: str) -> bool:
    is_rival = case.dtype == "float32" or case.trains_bias or case.is_jvp
    return is_rival or (case.accuracy and case.dtype != FP8)


def _fa3_jax_takes(case: Case, platform: str) -> bool:
    return _on_tensor_cores(case, platform) and case.head_size == 128 and not case.mask | case.bias


_torch_flash, _torch_cudnn = partial(_torch, "FLASH_ATTENTION"), partial(_torch, "CUDNN_ATTENTION")
JAXFLASH = Contender[Case](OURS, _jaxflash, lambda case, platform: True)
PEERS: tuple[Contender[Case], ...] = (
    Contender(PLAIN, _plain, lambda case, platform: case != case.without_options()),
    Contender("cuDNN", partial(_jax_nn, "cudnn"), _cudnn_takes),
    Contender("cuDNN-PyTorch", _torch_cudnn, _torch_takes, "torch", is_torch=True),
    Contender("FA2", _torch_flash, _fa2_takes, "torch", is_torch=True),
    Contender("FA3", _fa3, _fa3_takes, "fa3_fwd", is_torch=True, modes=("forward",)),
    Contender("FA3-JAX", _fa3_jax, _fa3_jax_takes, "flash_attn3_jax"),
    Contender("FA3-full", _fa3_full, _fa3_full_takes, "dew_flash_attn"),
    Contender("Flex", flex.attend, flex.takes, "torch", is_torch=True),
    Contender("jax.nn", _unfused, _unfused_takes),
    Contender(
        "jax.nn-TF32",
        partial(_jax_nn, "xla"),
        lambda case, platform: platform == "gpu" and case.dtype == "float32",
    ),
    Contender(
        "PyTorch",
        _torch_flash,
        lambda case, platform: platform == "cpu" and case.dtype == "float32",
        "torch",
        is_torch=True,
    ),
)
