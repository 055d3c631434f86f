from ray.util.metrics import Counter, Histogram

from rollmesh.actors.telemetry import METRICS
from tests.support.dashboard import charted


def test_the_dashboard_charts_each_metric_and_no_other():
    """tests/e2e/test_shared.py finds the same names at a real cluster's endpoint."""
    endings = {Counter: "_total", Histogram: "_bucket"}
    assert charted() == {name + endings.get(kind, "") for name, (kind, _, _) in METRICS.items()}
