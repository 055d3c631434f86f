import pytest

from rollmesh.config import Task
from rollmesh.envs.agentgym.items import read_items
from rollmesh.errors import InputError
from rollmesh.harness.registry import size_of


def size(**config):
    return size_of("t", Task(env="agentgym", config={"name": "textcraft", "url": "127.0.0.1:1"} | config))


@pytest.mark.parametrize(
    "text",
    [
        '[{"item_id": "textcraft_31"}, {"item_id": "textcraft_4"}, {"item_id": "textcraft_31"}]',
        '\ufeff{"Item_ID": "TextCraft_31", "more": 1}\r\n\r\n{"item_id": "my_own_4"}\r\n',
        '["textcraft_31", 4]',
    ],
)
def test_an_items_file_as_people_write_it(text, tmp_path):
    (path := tmp_path / "items.json").write_bytes(text.encode())
    assert read_items(str(path), "textcraft") == (31, 4)
    assert size(items=str(path)) == 2


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[]", "lists no item"),
        ('[\n{"item_id": "textcraft_1"}\n{}]', "line 3: not JSON"),
        ('{"item_id": 1}\n\n{"item_id": "textcraft_x"}', "line 3: should be like"),
        ('[{"item_id": 1}, {"id": 2}]', "row 2: should be like"),
        ('[{"item_id": "webarena_1"}]', "row 1: webarena_1 is an item of webarena"),
    ],
)
def test_a_bad_items_file_is_named_with_the_place(text, said, tmp_path):
    (path := tmp_path / "items.json").write_text(text)
    with pytest.raises(InputError, match=f"items.json: {said}"):
        size(items=str(path))


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"name": "webareena"}, "did you mean webarena"),
        ({"item": "x"}, "did you mean items"),
        ({"url": "ftp://127.0.0.1"}, "not an address"),
        ({"url": []}, "url"),
        ({"items": "missing.json"}, "missing.json: No such file"),
    ],
)
def test_a_bad_config_is_refused(config, said):
    with pytest.raises(InputError, match=said):
        size(**config)


def test_rows_without_a_file():
    assert (size(), size(name="BabyAI"), size(items=[3, 9, 3])) == (544, None, 2)
