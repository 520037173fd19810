"""What must hold in every run. Each check yields what went wrong."""

from collections import Counter
from statistics import fmean

from .resuming import places_in

WORST_FOR_A_SEED, WORST_FOR_A_KIND = 1.3, 1.05

# A worker is out this many seconds after its fault has first met a request, while other requests keep coming.
OUT_WITHIN = {
    "dies": 1,
    "freezes": 10,
    "hangs": 40,
    "never generates": 15,
    "errors": 60,
    "cuts streams": 60,
    "cannot transfer": 60,
    "cannot be reached": 90,
}
RESCUED_WITHIN = 90


def problems_in(run):
    for check in (
        _every_request_ends,
        _only_the_sick_are_out,
        _the_router_only_forwards,
        _models_stay_apart,
        _rollouts_end,
        _the_sick_are_found,
        _streams_outlive_their_workers,
    ):
        yield from check(run)


def _every_request_ends(run):
    yield from (f"the router raised {error}" for error in run.errors)
    yield from (f"never ended: {record}" for record in run.unended)
    if any(run.loads):
        yield f"loads are left: {run.loads}"
    for record in run.records:
        if record.call.data.count(b"HTTP/1.1 ") > 1 or record.call.data.count(b"[DONE]") > 1:
            yield f"ended twice: {record}"
        if b"sglext" in record.call.data or b'"choices":[]' in record.call.data:
            yield f"got counts that it did not ask for: {record}"
        if len(record.weights) > 1:
            yield f"mixed weights {record.weights}: {record}"
        if any(worker in run.misfits for worker, _, _ in record.legs):
            yield f"reached a worker that has no partner: {record}"


def _only_the_sick_are_out(run):
    yield from (f"{url} is out {why}" for url, why in run.wrongly_out.items())


def _the_router_only_forwards(run):
    """Unless an engine has given a request up or is sick, the router neither ends it nor sends it again."""
    for record in run.records:
        if record.aborts or record.ended_at is None or _met_the_sick(run, record):
            if any("not active" in message for message in record.aborts):
                yield f"went to a rank that is gone: {record}"
            continue
        if not (record.is_whole or record.has_left or record.may_be_aborted):
            yield f"ended by the router: {record}"
        legs = Counter(worker.role for worker, _, _ in record.legs)
        may_move = any(worker in run.drained for worker, _, _ in record.legs)
        if max(legs.values(), default=0) > record.ask.samples and not may_move:
            yield f"sent again: {record}"


def _met_the_sick(run, record):
    """A worker that has just died never sees its leg."""
    died_at = run.sick.hit_at if run.sick and run.scenario.fault[1] == "dies" else None
    return any(
        worker is run.sick or (died_at and died_at - 1 < time < run.out_at + 1) for worker, time, _ in record.legs
    )


def _models_stay_apart(run):
    is_stopped = any(name == "stop the router" for _, name, _ in run.scenario.calls)
    for record in run.records:
        if any((worker in run.neighbours) != bool(record.ask.model) for worker, _, _ in record.legs):
            yield f"reached another model's worker: {record}"
        if record.ask.model and not (record.is_whole and (is_stopped or record.legs[0][1] < record.sent_at + 0.1)):
            yield f"was delayed or lost by another model's trouble: {record}"


def _rollouts_end(run):
    for at, waiting, running in run.rollout_ends if not run.sick else ():
        late = [record for record in waiting if record.ended_at is None or record.ended_at > at + 10]
        if late and running >= 2:
            yield f"{len(late)} requests outlived an abort_all by 10 s, such as {late[0]}"


def _the_sick_are_found(run):
    if not (run.sick and run.sick.hit_at):
        return
    fault, since = run.scenario.fault[1], run.sick.hit_at
    if _undisturbed_seconds(run, since, run.out_at or run.recovered_at) > OUT_WITHIN[fault]:
        hit, out = since - run.zero, (run.out_at or run.recovered_at) - run.zero
        yield f"the worker that {fault} first met a request at {hit:.1f} s, and was in service until {out:.1f} s"
    for record in run.records if fault == "hangs" else ():
        for worker, sent_at, ends in record.legs:
            has_output = record.ask.streams and any(time <= since for time in record.first_tokens.values())
            closed_at = min([*ends, run.recovered_at])
            if (
                worker is run.sick
                and not has_output
                and _undisturbed_seconds(run, max(sent_at, since), closed_at) > RESCUED_WITHIN
            ):
                yield f"was left on a hung worker: {record}"


def _streams_outlive_their_workers(run):
    """A trainer's call may rightly end a stream, or change the weights that it needs."""
    scenario = run.scenario
    is_quiet = all(name in ("cordon", "add a misfit") for _, name, _ in scenario.calls)
    must_go_on = is_quiet and scenario.fault and scenario.fault[1] in ("dies", "cuts streams", "freezes")
    for record in [each for each in run.records if scenario.resumes and each.ask.streams and each.ended_at]:
        ask = record.ask
        if record.is_whole and ask.samples == 1 and places_in(record) != list(range(ask.request.output_tokens)):
            yield f"lost or doubled tokens: {record}"
        is_resumable = not (
            ask.is_poison or ask.request.media_seconds or (ask.samples > 1 and "plain" in scenario.fleet)
        )
        if must_go_on and is_resumable and record.first_tokens and not (record.is_whole or record.has_left):
            yield f"was not resumed: {record}"


def _undisturbed_seconds(run, since, until):
    """An admin's call may rightly stop the evidence, so the count starts anew after each."""
    for began, ended in run.disturbances:
        if began < until and ended + 5 > since:
            since = ended + 5
    return until - since


def figures_of(run):
    """The mean time to a first token, and the time until the last answer has ended."""
    records = [record for record in run.records if record.ended_at is not None and not record.ask.model]
    return fmean(each.first_token_seconds for each in records), max(each.ended_at for each in records) - run.zero
