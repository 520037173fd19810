"""The joined text is checked with Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families

from fastlb.telemetry.exposition import Exposition

TEXT = rb"""# HELP wait Seconds.
# TYPE wait histogram
wait_bucket{le="+Inf",name="a} \"b\",worker_addr="} 2.0
wait_count 2
wait_sum{} 1e-3
# TYPE calls_total counter
calls_total{worker_addr="old",by="x"} 3 1700000000
untyped NaN
<html>not a sample</html>
"""


def test_families_stay_together_and_every_sample_names_its_worker():
    joined = Exposition()
    for url in "ab":
        list(joined.add(url, TEXT))
    wait, calls, *untyped = text_string_to_metric_families(b"".join(joined.pieces()).decode())
    assert (wait.type, wait.documentation, calls.type) == ("histogram", "Seconds.", "counter")
    assert [(each.labels["worker_addr"], each.value) for each in wait.samples] == [
        (url, value) for url in "ab" for value in (2, 2, 0.001)
    ]
    assert wait.samples[0].labels["name"] == 'a} "b",worker_addr='
    assert [each.labels for each in calls.samples] == [{"worker_addr": url, "by": "x"} for url in "ab"]
    assert [each.labels for family in untyped for each in family.samples] == [{"worker_addr": url} for url in "ab"]
