"""Clusters and accelerators that are not here, by their environment and the arguments passed."""

import importlib.util
import os
import types

import jax
import numpy as np
import pytest

import zoo
from tests.files import write
from tests.helpers import mesh, random_model
from zoo._analysis.chips import chip_of
from zoo._cli import process
from zoo._sharding import cluster

SLURM = {"SLURM_STEP_TASKS_PER_NODE": "2(x2),1", "SLURM_NODEID": "1", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize("arguments", [(), ("127.0.0.1:1", 5, 3)])
@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        (SLURM, [1]),
        (SLURM | {"SLURM_NODEID": "2", "SLURM_LOCALID": "0"}, []),
        (SLURM | {"SLURM_GPUS_PER_TASK": "4"}, []),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}, []),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}, [2]),
    ],
)
def test_the_gpus_that_a_task_takes(monkeypatch, arguments, environment, expected):
    passed = {}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: passed.update(options))
    zoo.init_distributed(*arguments)
    assert passed and passed.get("local_device_ids") == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, False),
        ({"KUBERNETES_SERVICE_HOST": "x"}, False),
        ({"KUBERNETES_SERVICE_HOST": "x", "JOB_COMPLETION_INDEX": "0"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a"}, False),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True),
        ({"TPU_PROCESS_ADDRESSES": "a:1,b:1"}, True),
    ],
)
def test_detecting_a_cluster(monkeypatch, tmp_path, environment, expected):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        patch.setattr(cluster, "_PCI", tmp_path)
        patch.setattr(importlib.util, "find_spec", lambda name: object())
        assert cluster.in_cluster() == expected


@pytest.mark.parametrize(
    ("vendor", "device", "expected"),
    [("0x1ae0", "0x0063", True), ("0x1ae0", "0x0042", False), ("0x10de", "0x0063", False)],
)
def test_only_a_tpu_is_taken_for_one(monkeypatch, tmp_path, vendor, device, expected):
    write(tmp_path / "0000:00:04.0/vendor", vendor + "\n")
    write(tmp_path / "0000:00:04.0/device", device + "\n")
    monkeypatch.setattr(cluster, "_PCI", tmp_path)
    assert cluster.has_tpu() == expected


def test_several_hosts_keep_no_cache_of_ours(monkeypatch):
    theirs = jax.config.jax_compilation_cache_dir
    process.keep_no_programs_by_host()
    assert jax.config.jax_compilation_cache_dir == theirs
    updates = []
    monkeypatch.setattr(process, "_cache_folder", lambda: theirs)
    monkeypatch.setattr(jax.config, "update", lambda *setting: updates.append(setting))
    process.keep_no_programs_by_host()
    assert updates == [("jax_compilation_cache_dir", None)]


def gpu(number, kind="NVIDIA H100 80GB HBM3", host=0):
    def memory_stats():
        assert host == 0, "another process's device was asked"
        return {"bytes_limit": 123}

    names = {"platform": "gpu", "device_kind": kind, "process_index": host}
    return types.SimpleNamespace(id=number, memory_stats=memory_stats, **names)


def test_gpus_are_sorted_as_jax_sorts_them():
    arranged = zoo._sharding.mesh._arrange([2, 2], [gpu(n) for n in (2, 3, 0, 1)])
    assert [device.id for device in arranged.flat] == [0, 1, 2, 3]


def test_memory_is_asked_of_this_hosts_device(monkeypatch):
    other, own = gpu(0, host=1), gpu(1)
    monkeypatch.setattr(jax, "local_devices", lambda: [own])
    assert chip_of([other, own]).memory == 123


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        ("TPU v5e", 197),
        ("TPU v5 lite", 197),
        ("TPU v5p", 459),
        ("TPU v6e", 918),
        ("TPU7x", 1153.5),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L4", 121),
        ("Tesla T4", 65),
    ],
)
def test_chips_by_the_names_that_jax_gives(kind, teraflops):
    assert chip_of([gpu(0, kind)]).flops == teraflops * 1e12


def test_cudnn_gets_a_window_as_such_and_one_mask_of_even_length_for_all_heads(monkeypatch):
    calls = []

    def record(q, k, v, mask, local_window_size, **_):
        calls.append((None if mask is None else mask.shape, local_window_size))
        return q

    monkeypatch.setattr("zoo._kernels.attention.vendors._obstacle", lambda *_: "")  # as on a GPU
    monkeypatch.setattr(jax.nn, "dot_product_attention", record)
    layer = random_model(zoo.nn.Attention, 8, 4, 2, causal=True, window=3, implementation="cudnn")
    jax.eval_shape(zoo.batched(layer), np.ones((2, 5, 8), "f4"))
    assert calls[-1] == (None, (2, 0))
    jax.eval_shape(zoo.batched(layer), np.ones((2, 5, 8), "f4"), mask=np.ones((2, 5), bool))
    assert calls[-1] == ((2, 1, 6, 6), (2, 0))


def test_on_an_accelerator_the_checks_ask_for_the_highest_precision(monkeypatch):
    seen = []

    def model(x):
        seen.append(jax.config.jax_default_matmul_precision)
        return x

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    zoo.testing.assert_same_outputs(model, np.ones(2), meshes=mesh(data=2))
    assert seen == ["highest"] * 2
