"""Every use of JAX's private API (`jax._src`). Check this module first after upgrading JAX."""

from collections.abc import Callable
from typing import Any

from jax._src import cache_key, compilation_cache, distributed, xla_bridge
from jax._src.lib import _jax, xla_client

from shardgraph.parallel.environment import LOOPBACK_ADDRESS


def get_distributed_state() -> Any:
    """Returns the state of `jax.distributed`: `process_id`, `num_processes` and the key-value store's `client`."""
    return distributed.global_state


def wrap_compilation_cache(directory: str, wrap_cache: Callable[[Any], Any]) -> None:
    """Makes JAX use `wrap_cache(cache)` in place of its persistent cache, if it opens that in `directory`."""
    get_default_cache = compilation_cache.get_file_cache

    def get_file_cache(path: str) -> Any:
        cache_and_path = get_default_cache(path)
        return (wrap_cache(cache_and_path[0]), path) if cache_and_path and path == directory else cache_and_path

    compilation_cache.get_file_cache = get_file_cache


def register_loopback_cpu_backend(broadcast_from_primary: Callable[[Callable[[], int]], int]) -> None:
    """Registers a CPU backend for processes on one host, with two changes for which JAX has no option.

    Args:
        broadcast_from_primary: Calls a function on process 0, and returns its result on every process.
    """
    client = get_distributed_state().client

    def make_backend() -> Any:
        # By default Gloo listens on the address of the hostname, which other hosts can reach.
        backend = xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=LOOPBACK_ADDRESS))
        # Only process 0 writes the compilation cache, and the cache key of a CPU executable depends on the process.
        # Every process therefore uses the topology fingerprint of process 0.
        fingerprint = broadcast_from_primary(
            lambda: xla_client.get_topology_for_devices(backend.devices()).fingerprint()
        )
        default_hash_devices = cache_key._hash_accelerator_config

        def hash_devices(hash_obj: Any, accelerators: Any) -> None:
            if accelerators[0].platform == "cpu":
                hash_obj.update(str(fingerprint).encode())
            else:
                default_hash_devices(hash_obj, accelerators)

        cache_key._hash_accelerator_config = hash_devices
        return backend

    xla_bridge.register_backend_factory("cpu", make_backend, fail_quietly=False)
