"""JAX's own harnesses for its primitives. AMPJAX_ALL_HARNESSES=1 runs every one, in about half an hour."""

import collections
import os
import random
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ampjax import amp_jit

pytestmark = pytest.mark.filterwarnings("ignore")  # They ask for 64-bit types and lossy casts.
harnesses = pytest.importorskip("jax._src.internal_test_util.test_harnesses")

GROUPS = collections.defaultdict(list)
for harness in sorted(harnesses.all_harnesses, key=lambda h: h.fullname):
    if harness.dtype in (np.float32, np.int32) and harness.filter("cpu"):
        GROUPS[harness.group_name].append(harness)


def assert_close(got, want, tolerance):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
        got, want = jax.random.key_data(got), jax.random.key_data(want)
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        return np.testing.assert_array_equal(got, want)
    got, want = (np.asarray(x).astype(np.complex128) for x in (got, want))
    largest = np.abs(want[np.isfinite(want)]).max(initial=0) or 1
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * largest)


@pytest.mark.parametrize("group", sorted(GROUPS))
def test_exact_at_o0_and_close_at_o2(group):
    count = len(GROUPS[group]) if os.environ.get("AMPJAX_ALL_HARNESSES") else 8 if "general" in group else 1
    ran = 0
    for harness in random.Random(0).sample(GROUPS[group], min(count, len(GROUPS[group]))):
        try:
            args = harness.dyn_args_maker(np.random.RandomState(zlib.crc32(harness.fullname.encode())))
            want = jax.block_until_ready(jax.jit(harness.dyn_fun)(*args))
        except Exception:  # JAX itself cannot run it here.
            continue
        ran += 1
        for level, tolerance in ("O0", 0), ("O2", 2e-2):
            got = amp_jit(harness.dyn_fun, level=level)(*args)
            jax.tree.map(lambda g, w, t=tolerance: assert_close(g, w, t), got, want)
    if not ran:
        pytest.skip("jax.jit fails on these harnesses too")
