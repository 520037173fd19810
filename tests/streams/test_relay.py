"""The tests of other packages in which a stream lasts, run again with a stream process.

`pytest --stream-processes 1` runs the whole suite that way.
"""

# ruff: noqa: F401

from tests.http.test_clients import (
    test_100_continue_never_lands_inside_an_earlier_answer,
    test_connection_closes_after_the_answer,
    test_pipelined_answers_keep_their_order,
)
from tests.relay.test_abort import (
    test_other_requests_go_on,
    test_request_ends_even_if_its_workers_ignore_the_abort,
    test_rid_that_the_engine_made_up,
)
from tests.relay.test_answers import (
    test_events_arrive_while_decode_still_runs,
    test_prefill_is_read_to_its_end_while_decode_streams,
)
from tests.relay.test_faults import (
    once,
    test_client_that_leaves_closes_a_plain_worker,
    test_cut_between_events_is_reported_in_the_routes_own_events,
    test_cut_stream_never_looks_complete,
    test_failure_after_the_first_tokens_is_passed_on_and_not_retried,
    test_prefill_dying_after_the_transfer_does_not_hurt_the_stream,
    test_request_timeout_ends_a_running_stream,
)
