import pytest

from rollmesh.errors import InputError
from rollmesh.sizing.hardware import GIB, Card, Hardware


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
