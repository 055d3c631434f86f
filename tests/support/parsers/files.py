"""Parsers of data files and of the run folder. Each gives a value, or a refusal that names the file."""

import io
import json

from rollmesh.config import Task
from rollmesh.data import sources
from rollmesh.data.tables import Columns, read_json, read_rows
from rollmesh.envs.agentgym import items
from rollmesh.envs.text.webshop_catalogue import Catalogue
from rollmesh.envs.waa.tasks import read_task
from rollmesh.rollout.pass_rates import read_pass_rates
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.store.files import read_lines, to_lines
from rollmesh.store.trace import write_trace
from tests.support.parsers.listing import in_file, parser

_COLUMNS = Columns(("question", "answer"), ("hint",))


def _rows(text, name):
    for row in read_rows(in_file(text, name), _COLUMNS):
        assert name in row.where and all(row.text(column, "").encode() is not None for column in row.values)


@parser('Title\nQuestion;answer;hint\r\n"a ""b""\nc";1,5;\n', "question,answer\na,1\n")
def csv_tables(text):
    _rows(text, "rows.csv")


@parser(
    '{"question": "a", "answer": 1}\n{"question": "b", "answer": 2.5, "hint": null}\n',
    '{"data": [{"question": "a", "answer": 1}]}',
    '{"question": {"0": "a"}, "answer": {"0": 1}}',
)
def json_tables(text):
    _rows(text, "rows.json")


@parser('{"a": [1, 2.5, "b"]}')
def json_files(text):
    read_json(in_file(text, "any.json"))


@parser(
    "---\nconfigs:\n- config_name: a\n  default: true\n  data_dir: d\n  data_files: [{split: b, path: '*.csv'}]\n---"
)
def dataset_cards(text):
    names = ["d/train.csv", "e/test.csv"]
    subsets, _ = sources._by_card(in_file(text, "README.md"), names) or ({}, None)
    assert all(set(files) <= set(names) for splits in subsets.values() for files in splits.values())


@parser(
    '{"asin": "A", "name": "n", "pricing": "$9.99 - $1,050.00", "customization_options": {"c": [{"value": "red"}]}}\n'
    '{"A": {"attributes": ["x"], "instruction": "buy", "instruction_attributes": "[\\"x\\"]"}}'
)
def shop_catalogues(text):
    products, _, notes = text.partition("\n")
    columns = Columns(("asin",), ("name", "pricing", "customization_options"))
    catalogue = Catalogue(read_rows(in_file(products, "shop.json"), columns), in_file(notes, "notes.json"), None, None)
    assert all(product.price >= 0 for product in catalogue.products) and catalogue.goal(0)


@parser('[{"item_id": "textcraft_31"}, 4]', '{"item_id": "textcraft_1"}\n"2"\n')
def agentgym_items(text):
    items._read.cache_clear()
    numbers = items.read_items(str(in_file(text, "items.json")), "textcraft")
    assert len(set(numbers)) == len(numbers) and min(numbers) >= 0


@parser('{"instruction": "a", "config": [{"type": "launch"}], "evaluator": {"postconfig": [{"type": "sleep"}]}}')
def desktop_tasks(text):
    task = read_task(in_file(text, "task.json"))
    assert task.instruction.strip() and all(isinstance(step["type"], str) for step in (*task.setup, *task.post_steps))


@parser(
    '{"format": 1, "tasks": {"a": {"env": "maze", "size": 9, "config": null, "items": '
    '[{"item": 1, "pass_rate": 0.5, "episodes": 2, "successes": 1, "dropped": 0}]}}}'
)
def pass_rate_files(text):
    rates = read_pass_rates(in_file(text, "pass_rates.json"), "a", Task(env="maze"), 9, lambda _: None)
    assert all(0 <= rate <= 1 for rate in rates.values())


@parser('{"step": 1, "a": 0.5}\n{"step": 2, "b": null}\n{"step"')
def stored_lines(text):
    written = to_lines(read_lines(in_file(text, "lines.jsonl")))
    assert to_lines(read_lines(in_file(written, "lines.jsonl"))) == written


@parser(
    '{"format": 1, "step": 2, "model": "m", "files": {}, "adapter": '
    '{"rank": 2, "alpha": 4, "targets": ["q_proj"], "quantization": "none"}}'
)
def checkpoint_manifests(text):
    checkpoint = Checkpoint.open(in_file(text, "step-000002/checkpoint.json").parent)
    assert isinstance(checkpoint.step, int) and isinstance(checkpoint.model, str | None)


@parser(
    '{"name": "update", "ts": 1, "dur": 2, "pid": 3, "args": {"step": 1}}\n'
    '{"task": "a", "machine": "m", "spans": [{"name": "waiting", "start": 1.5, "seconds": 2}]}\n'
)
def traces(text):
    events, _, episodes = text.partition("\n")
    in_file(episodes, "traced/episodes/train-000001.jsonl")
    write_trace(in_file(events, "traced/traces/driver.jsonl").parents[1], out := io.StringIO())
    assert isinstance(json.loads(out.getvalue())["traceEvents"], list)
