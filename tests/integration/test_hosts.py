"""Two processes, of which the first compiles for both, on Auto mesh axes."""

import jax
import numpy as np
import pytest

import jaxflash
from tests.support.cases import F32, FP8, int32, normal
from tests.support.programs import run_in_two_processes

FLAG = "jax_remove_custom_partitioning_ptr_from_cache_key"


def one_process(address, index):
    from jax._src import cache_key

    # Unlike a GPU's, a CPU's topology differs between processes, so that no program can be shared.
    cache_key._hash_accelerator_config = lambda *_: None
    jax.config.update("jax_share_binary_between_hosts", True)
    jax.config.update("jax_share_binary_between_hosts_timeout_ms", 120_000)
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))

    def spread(array):
        sharding = jax.NamedSharding(mesh, jax.P(None, None, "x"))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    query, rows, cache = (
        normal(1, (1, 8, 2, 8)),
        np.ones((1, 2, 8), F32),
        np.zeros((1, 1, 2, 8), FP8),
    )
    attend = jax.jit(lambda x: jaxflash.dot_product_attention(x, x, x))
    write = jax.jit(lambda x: jaxflash.reshape_and_cache(rows, rows, x, x, int32(0))[0])
    for function, array in ((attend, query), (write, cache)):
        with pytest.raises(ValueError, match=f"jax_share_binary_between_hosts.*{FLAG}"):
            function(spread(array))

    jax.config.update(FLAG, True)
    expected = jax.nn.dot_product_attention(query, query, query)[:, :, index : index + 1]
    np.testing.assert_allclose(attend(spread(query)).addressable_data(0), expected, atol=1e-5)
    np.testing.assert_array_equal(np.float32(write(spread(cache)).addressable_data(0)), 1)


def test_sharing_a_program_needs_the_flag_that_the_error_names():
    run_in_two_processes(__name__, "one_process")
