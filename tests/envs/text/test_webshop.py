import json
import re
from pathlib import Path

import pytest

from rollmesh.envs.text.webshop import GRL_DATA, WebShop
from rollmesh.errors import InputError
from tests.support.data_tasks import play, shop_at_random, wins

GRL = {
    "observation_mode": "text",
    "server": "None",
    "filter_goals": "None",
    "limit_goals": -1,
    "num_products": "None",
    "human_goals": False,
    "show_attrs": False,
    "dataset_size": "small",
}


def product(asin, name, price="$12.50", category="Wear \u203a Tops \u203a Shirts", **options):
    return {
        "asin": asin,
        "name": name,
        "full_description": f"All about {asin}.",
        "small_description": ["Stitched twice"],
        "pricing": price,
        "customization_options": {key: [{"value": one} for one in values] for key, values in options.items()} or "",
        "query": category,
        "product_category": category,
        "images": [""],
    }


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """A catalogue where a checkout of GRL has it. Goal 0 is a linen shirt in navy and large."""
    monkeypatch.chdir(tmp_path)
    items = [
        product("B1", "Plain Summer Shirt", Color=["Navy", "Red/White"], Size=["Large", "X-Large"]),
        product("B2", "Costly Shirt", "$1,050.00 - $1,200.00", Color=["Dark Navy"], Size=["Large"]),
        product("B3", "Linen Tablecloth", category="Home \u203a Table"),
        product("B4", "Lace Blind", "", Width=["10", "12"], Height=["10", "12"]),
        product("B1", "A second row for B1"),
        product("nan", "A failed scrape"),
        *(product(f"F{n}", f"Button {n}") for n in range(60)),
    ]
    notes = {
        "B1": {"attributes": ["linen"], "instruction": "Find me a linen shirt", "instruction_attributes": ["linen"]},
        "B2": {"attributes": ["pure linen"]},
        "B4": {"attributes": ["lace"], "instruction": "Find me a blind", "instruction_attributes": ["lace"]},
    }
    written = {
        "B1": [{"instruction": "a red top.", "instruction_attributes": ["linen"], "instruction_options": ["red"]}]
    }
    (GRL_DATA / "small").mkdir(parents=True)
    (GRL_DATA / "small/items_shuffle_1000.json").write_text(json.dumps(items, indent=1))
    (GRL_DATA / "small/items_ins_v2_1000.json").write_text(json.dumps(notes))
    (GRL_DATA / "items_human_ins.json").write_text(json.dumps(written))
    return GRL


def solver(text):
    """Goes by the pages alone: opens the results in turn until one has all that is asked for."""
    kind, wanted, options, budget = re.search(r"Find me (.*) \((.*)\)(.*), and price lower than (\S+)", text).groups()
    clicks = [f"click[{value}]" for value in re.findall(r": ([^,]+)", options)]
    results = yield f"search[{kind} {wanted}]"
    back = ""
    for asin, title, price in re.findall(r"(S0\w+) \[SEP\] (.*?) \[SEP\] (?:\S+ to )?\$([\d.]+)", results):
        page = yield f"{back}click[{asin}] || click[description]"
        about = f"{title} {page.partition('< Prev')[2]}".lower()
        if all(words in about for words in (kind, *wanted.split(", "))) and float(price) < float(budget):
            yield " || ".join(["click[< prev]", *clicks, "click[buy now]"])
        back = "click[< prev] || click[< prev] || "


@pytest.mark.slow
async def test_a_solver_wins_and_random_clicks_lose():
    assert WebShop.size({}) >= 200
    assert await wins("webshop", solver) == 100
    assert await wins("webshop", shop_at_random) < 10


@pytest.mark.parametrize(
    ("clicks", "reward"),
    [
        ("b1 navy large", 1),
        ("b1 x-large navy large", 1),
        ("b1 navy x-large", 3 / 4),
        ("b1", 2 / 4),
        ("b1 navy large <_prev b1", 2 / 4),
        ("b1 navy large features <_prev", 1),
        ("b2 dark_navy large", 3 / 4),  # alike in attribute and colour, but too dear
        ("b3", 0),  # linen and cheap, but no shirt
    ],
)
async def test_a_purchase_scores_by_what_it_meets(shop, clicks, reward):
    actions = ["search[Shirts, linen]", *(f"click[{label.replace('_', ' ')}]" for label in clicks.split())]
    opening, (outcome,) = await play("webshop", 0, [" || ".join([*actions, "CLICK[Buy Now]"])], **shop)
    assert re.search(r"a linen shirt with color: navy, and size: large, and price lower than [345]0\.00", opening)
    assert (outcome.reward, outcome.done, outcome.success, outcome.valid) == (reward, True, reward == 1, True)


async def test_a_product_of_another_kind_with_a_word_in_common_scores_half(shop):
    items = json.loads((path := GRL_DATA / "small/items_shuffle_1000.json").read_text())
    items[0]["name"] = "Plain Loose Light Summer Linen Shirt"
    path.write_text(json.dumps(items))
    _, (outcome,) = await play("webshop", 0, ["search[tablecloth] || click[b3] || click[buy now]"], **shop)
    assert outcome.reward == 0.5 * 2 / 4


async def test_results_are_ranked_and_paged(shop):
    actions = ['search[button" OR 37 NEAR(]', *["click[next >]"] * 5, "click[< prev]", "click[back to search]"]
    _, outcomes = await play("webshop", 0, actions, **shop)
    pages = [re.findall(r"click\[(f\d+)\]", one.observation.text) for one in outcomes]
    assert pages[0][0] == "f37"
    assert len({asin for page in pages for asin in page}) == 50
    assert [one.valid for one in outcomes] == [True] * 5 + [False, True, True]
    assert pages[6] == pages[3]
    assert "search[<words>]" in outcomes[7].observation.text


async def test_what_is_not_on_the_page_is_invalid(shop):
    actions = ["click[buy now]", "search[]", "buy", "search[zzz]", "click[b1]"]
    _, outcomes = await play("webshop", 0, actions, **shop)
    assert [one.valid for one in outcomes] == [False, False, False, True, False]


@pytest.mark.parametrize(("seed", "width", "height"), [(4, 10, 10), (5, 10, 12), (6, 12, 10), (7, 12, 12)])
async def test_options_that_share_a_label_can_all_be_chosen(shop, seed, width, height):
    actions = f"search[blind] || click[b4] || click[{width}] || click[{height}] || click[buy now]"
    assert (await play("webshop", seed, [actions], **shop))[1][0].success


async def test_goals_that_people_wrote_and_the_rich_pages(shop):
    config = shop | {"human_goals": True, "observation_mode": "text_rich", "show_attrs": True}
    actions = ["search[shirt] || click[b1] || click[red | white]", "click[attributes]", "click[< prev]||click[buy now]"]
    opening, (item, attributes, bought) = await play("webshop", 0, actions, **config)
    assert "a red top, and price lower than" in opening
    assert "[button] navy [button_]\n[clicked button] red | white [clicked button_]" in item.observation.text
    assert "\nlinen\n" in attributes.observation.text
    assert bought.success


def test_the_goals_are_the_rows(shop):
    assert WebShop.size(shop) == 8
    assert WebShop.size({"dataset_path": str(GRL_DATA / "small")}) == 8
    assert WebShop.size(shop | {"num_products": 2}) == 4
    assert WebShop.size(shop | {"limit_goals": 3}) == 3
    assert WebShop.size({"human_goals": True}) > 20


def test_the_sample_stands_in_for_the_small_catalogue_alone(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    assert WebShop.size(GRL) == WebShop.size({})
    assert "plays its own sample" in caplog.text
    with pytest.raises(InputError, match="full needs a dataset_path"):
        WebShop.size(GRL | {"dataset_size": "full"})


@pytest.mark.parametrize(
    ("items", "notes", "message"),
    [
        ([product("B1", "Shirt", "ask us")], "{}", r"items\.json: line 1: the pricing 'ask us' is no price"),
        ([product("B1", "Shirt")], '{\n"B1": }', r"notes\.json: line 2: this is not JSON"),
        ([product("B1", "Shirt")], '{"B1": 3}', r"notes\.json: B1: should be an object"),
        ([product("B1", "Shirt")], "{}", r"notes\.json: no product of the catalogue has an instruction"),
        ([product("B1", "Shirt")], None, "attributes_path is missing"),
    ],
)
def test_a_broken_catalogue_is_bad_input(tmp_path, monkeypatch, items, notes, message):
    monkeypatch.chdir(tmp_path)
    Path("items.json").write_text(json.dumps(items))
    Path("notes.json").write_text(notes or "")
    with pytest.raises(InputError, match=message):
        WebShop.size({"dataset_path": "items.json", "attributes_path": notes and "notes.json"})
