"""Several hosts."""

import signal
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from zoo._base import UsageError
from zoo._sharding.batch import batch_sharding
from zoo._sharding.cluster import local_device_ids


def init_distributed(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    **options: Any,
) -> None:
    """Joins the other hosts. Call it on each, before anything makes an array.

    With no arguments, JAX detects TPU pods, Kubernetes jobs, Slurm and Open MPI. Otherwise give the
    first three. A task that is alone on its node takes all the node's GPUs; several take one each.

    Args:
        coordinator: the "host:port" of process 0.
        num_processes: how many there are.
        process_id: this one's, from 0.
        options: go to `jax.distributed.initialize`.
    """
    if jax.distributed.is_initialized():
        return
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if any(given) and not all(given):
        raise UsageError(
            "Give the coordinator, the number of processes and this one's id together."
        )
    if coordinator is not None and num_processes is not None and process_id is not None:
        host, _, port = coordinator.rpartition(":")
        if not host or not port.isdecimal() or not 0 <= process_id < num_processes:
            raise UsageError(
                f"Need a coordinator like host:1234 and an id from 0 to {num_processes - 1}, "
                f"not {coordinator!r} and {process_id}."
            )
        options.setdefault("cluster_detection_method", "deactivate")
        if host.startswith("127.") or host in ("localhost", "[::1]"):  # JAX would bind everywhere
            options.setdefault("coordinator_bind_address", coordinator)
    # With JAX's default, the survivors of a dead host hang for a minute and a half.
    options.setdefault("heartbeat_timeout_seconds", 10)
    if "local_device_ids" not in options and (ids := local_device_ids()) is not None:
        options["local_device_ids"] = ids
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        jax.distributed.initialize(coordinator, num_processes, process_id, **options)
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"Could not join the other hosts: {error}\nCall zoo.init_distributed before anything "
            "makes an array. Outside a TPU pod, Slurm or Open MPI, give it a coordinator."
        ) from error
    # JAX installs a handler that only sets a flag, so before `fit` SIGTERM would do nothing.
    if on_sigterm is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)


def on_first_host(action: Callable[[], Any]) -> None:
    """Runs `action` on one host while the others wait. If it fails, all of them fail."""
    failure = None
    try:
        if jax.process_index() == 0:
            action()
    except Exception as error:
        failure = error
    if any_host(failure is not None):
        raise failure or UsageError("Host 0 has stopped; its output says why.")


def any_host(flag: bool) -> bool:
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


def rows_of_this_host(mesh: Mesh, size: int) -> np.ndarray:
    """The rows of a batch that this host's devices hold."""
    parts = batch_sharding((size,), mesh).addressable_devices_indices_map((size,)).values()
    return np.unique(np.concatenate([np.arange(size)[part] for part in parts]))
