import pytest

from rollmesh.errors import InputError
from rollmesh.sizing.hardware import GIB, Card, Hardware
from rollmesh.sizing.host import this_host
from tests.support.cards import path_with_cards


@pytest.mark.parametrize(
    ("typed", "count", "name"),
    [
        ("4xA10G", 4, "A10G"),
        ("4 x a10g", 4, "A10G"),
        ("8\N{MULTIPLICATION SIGN}NVIDIA H100", 8, "H100"),
        ("A100-80GB", 1, "A100-80GB"),
        ("2xa100 40gb", 2, "A100-40GB"),
        ("RTX 4090", 1, "RTX4090"),
        ("1x24GB", 1, "24 GB"),
        ("16GiB", 1, "16 GB"),
    ],
)
def test_gpus_are_read_as_people_type_them(typed, count, name):
    hardware = Hardware.named(typed)
    assert (hardware.gpus, hardware.card.name) == (count, name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("8xA100",), "write A100-40GB or A100-80GB"),
        (("4xA10H",), "no card is called 'A10H'"),
        (("4",), "Write a count and a card"),
        (("",), "Write a count and a card"),
        (("0xH100",), "count from 1"),
        (("H100", 0), "count from 1"),
        (("H100", 1, float("nan")), "--host-gib"),
        (("H100", 1, -4), "--host-gib"),
    ],
)
def test_other_hardware_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Hardware.named(*options)


def test_an_a10g_has_22_gib():
    assert round(Hardware.named("A10G").card.bytes / GIB, 1) == 22.0


def test_cards_before_ampere_have_no_bfloat16():
    old = ["Tesla T4", "Tesla V100-SXM2-16GB", "NVIDIA GeForce RTX 2080 Ti", "Quadro RTX 6000"]
    new = ["NVIDIA A10G", "NVIDIA L4", "NVIDIA GeForce RTX 3060", "NVIDIA RTX 2000 Ada Generation", "24 GB"]
    assert [name for name in old + new if Card(name, 0).has_bfloat16] == new


@pytest.mark.parametrize(
    ("visible", "local", "name", "mixed"),
    [("1", False, "A100", False), ("0,1", True, "A100", False), ("0,1", False, "Display", True)],
)
def test_a_card_that_a_run_does_not_use_does_not_count(tmp_path, monkeypatch, visible, local, name, mixed):
    monkeypatch.setenv("PATH", path_with_cards(tmp_path, {"Display": 4096, "A100": 81920}))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (this_host(local).card.name, this_host(local).mixed) == (name, mixed)
