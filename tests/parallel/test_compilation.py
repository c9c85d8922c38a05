import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from shardgraph.parallel import distributed
from shardgraph.parallel.abstract_mesh import make_abstract_mesh
from shardgraph.parallel.compilation import compile_lowered, enable_compilation_cache, get_compiler_options
from shardgraph.parallel.machine import parse_target
from shardgraph.parallel.sharding import ShardingContext


def test_compile_retries_without_rejected_async_all_to_all_option(caplog):
    options = get_compiler_options(ShardingContext(make_abstract_mesh(parse_target("v5e-8"), 1, 8)))
    assert options == {"xla_tpu_enable_async_all_to_all": "true"}
    lowered = jax.jit(lambda x: 2 * x).lower(np.float32(3))
    assert compile_lowered(lowered, options)(np.float32(3)) == 6  # The CPU compiler has no such option.
    assert "slower than `plan` estimates" in caplog.text
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_unknown"):
        compile_lowered(lowered, {"xla_unknown": True} | options)


@pytest.mark.parametrize(
    ("user_options", "expected_updates"),
    [
        ({}, ["jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"]),
        ({"jax_persistent_cache_min_compile_time_secs": 5.0}, ["jax_compilation_cache_dir"]),
        ({"jax_compilation_cache_dir": "user_directory"}, []),
        ({"jax_enable_compilation_cache": False}, []),
    ],
)
def test_compilation_cache_retains_options_set_by_user(monkeypatch, user_options, expected_updates):
    defaults = {
        "jax_compilation_cache_dir": None,
        "jax_enable_compilation_cache": True,
        "jax_persistent_cache_min_compile_time_secs": 1.0,
    }
    assert defaults.keys() <= jax.config.values.keys()
    updates = {}
    fake_jax = SimpleNamespace(config=SimpleNamespace(values=defaults | user_options, update=updates.__setitem__))
    monkeypatch.setattr("shardgraph.parallel.compilation.jax", fake_jax)
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", raising=False)
    enable_compilation_cache()
    assert list(updates) == expected_updates


def test_gpu_job_disables_sharded_autotuning_with_a_flag_that_xla_accepts(monkeypatch):
    monkeypatch.setattr(distributed, "find_spec", lambda _: True)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    distributed._disable_sharded_autotuning()
    assert os.environ["XLA_FLAGS"] == "--xla_cpu_enable_fast_math=false --xla_gpu_shard_autotuning=false"
    script = "import jax.numpy as jnp; jnp.ones(2) + 1"
    subprocess.run([sys.executable, "-Pc", script], env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)
