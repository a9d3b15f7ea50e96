"""What zoo takes devices to be able to do."""

import dataclasses
from typing import NamedTuple

import pytest

import zoo
from zoo._analysis.chips import chip_of


class Card(NamedTuple):
    device_kind: str
    platform: str = "gpu"


H100 = chip_of([Card("NVIDIA H100 80GB HBM3")])


def test_float32_products_take_longer_on_a_gpu():
    ideal = dataclasses.replace(H100, launch=0)
    assert (ideal.computing(989e12, 0, 2), ideal.computing(989e12, 0, 4)) == (1, 2)


def test_between_hosts_there_is_no_nvlink():
    inside, between = (H100.communicating("all-reduce", 1e9, 2, hosts=n) for n in (1, 2))
    assert between == pytest.approx(450 / 25 * inside, rel=0.01)


def test_an_unknown_card_needs_its_figures(monkeypatch):
    card = [Card("NVIDIA GeForce RTX 4090")]
    assert not chip_of(card).is_known
    monkeypatch.setenv("ZOO_DEVICE_FIGURES", "165,1008,32")
    assert chip_of(card).is_known and chip_of(card).flops == 165e12
    monkeypatch.setenv("ZOO_DEVICE_FIGURES", "165")
    with pytest.raises(zoo.UsageError, match="as in 165,1008,32"):
        chip_of(card)


@pytest.mark.parametrize("topology", ["h100", "h100:0x8", "k80:1x8", "h100:2x2x2"])
def test_a_topology_that_cannot_be_read(topology):
    with pytest.raises(zoo.UsageError, match="h100:2x8"):
        zoo.gpu_devices(topology)
