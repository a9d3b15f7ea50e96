"""What the machine and the environment say about a cluster. Nothing here asks a server."""

import importlib.util
import os
import re
from pathlib import Path

from zoo._base import UsageError

_PCI = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# From v3 to the eighth generation. Google's network cards and disks have the same vendor.
_TPUS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}


def has_tpu() -> bool:
    """By the PCI bus: /dev/vfio is any device that is passed through."""
    ours = (file.parent for file in _PCI.glob("*/vendor") if file.read_text().strip() == _GOOGLE)
    return any((device / "device").read_text().strip() in _TPUS for device in ours)


def in_cluster() -> bool:
    """Whether this process is one of several that JAX can detect."""
    environment = os.environ
    if any(
        environment.get(name, "1") != "1"
        for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
    ):
        return True
    if environment.get("JAX_PLATFORMS") != "cpu":
        if (
            environment.get("MEGASCALE_NUM_SLICES", "1") != "1"
            or "TPU_PROCESS_ADDRESSES_PATH" in environment
        ):
            return True
        if workers := environment.get("TPU_PROCESS_ADDRESSES") or environment.get(
            "TPU_WORKER_HOSTNAMES"
        ):
            return "," in workers
        if has_tpu() and importlib.util.find_spec("libtpu") is not None:
            return True
    if not {"KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX"} <= environment.keys():
        return False
    if importlib.util.find_spec("kubernetes") is None:
        raise UsageError(
            "This is a pod of an indexed Kubernetes job. To join the others, install "
            '"jax[k8s]", or give --coordinator. If each pod has a run of its own, give '
            "--num-processes 1."
        )
    return True


def local_device_ids() -> list[int] | None:
    """The GPUs that this task of Slurm or Open MPI should take; empty for all that it sees.

    JAX gives each task the one with its rank on the node, even if it is the only task there, and
    with a coordinator it gives each task all of them. None leaves the choice to JAX.
    """
    environment = os.environ
    if "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        tasks = int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
        rank = int(environment["OMPI_COMM_WORLD_LOCAL_RANK"])
    elif "SLURM_STEP_TASKS_PER_NODE" in environment:  # such as "2(x3),1"
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
        by_node = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
        tasks, rank = by_node[int(environment["SLURM_NODEID"])], int(environment["SLURM_LOCALID"])
    else:
        return None
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    has_its_own = "SLURM_GPUS_PER_TASK" in environment or (
        visible is not None and "," not in visible
    )
    return [] if tasks == 1 or has_its_own else [rank]
