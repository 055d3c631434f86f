"""Reads a trace, and holds it to the rules by which Perfetto imports Chrome's JSON format."""

import json
from collections import defaultdict


def slices_by_process(path):
    events = json.loads(path.read_text(), parse_constant=lambda name: 1 / 0)["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    found, open_until = defaultdict(list), defaultdict(list)
    assert all(event["ph"] in "XM" and type(event["pid"]) is type(event["tid"]) is int for event in events)
    for event in sorted((one for one in events if one["ph"] == "X"), key=lambda one: (one["ts"], -one["dur"])):
        assert event["ts"] >= 0 and event["dur"] >= 0 and isinstance(event["name"], str)
        ends, end = open_until[event["pid"], event["tid"]], event["ts"] + event["dur"]
        while ends and ends[-1] <= event["ts"]:
            ends.pop()
        assert not ends or end <= ends[-1], f"{event} overlaps its neighbour without nesting"
        ends.append(end)
        found[names[event["pid"]]].append(event)
    return found
