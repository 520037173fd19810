"""Which kind of worker can give a request its whole answer."""

from ..fleet.lineup import Lineup, Standing
from ..fleet.worker import Worker
from ..http.errors import HttpError
from ..protocol.request import Needs
from ..roles import Role


def capable(lineup: Lineup, needs: Needs) -> Lineup:
    """The workers that have what a request needs. An adapter that no worker has is left for a worker to refuse."""
    adapters = needs.adapters & lineup.adapters
    too_low = max((limit for limit in lineup.top_logprob_limits if limit < needs.top_logprobs), default=0)

    def keeps(standing: Standing) -> bool:
        worker = standing.worker
        in_pairs = worker.info.max_top_logprobs > too_low and not worker.info.older_than(*needs.pairs_since)
        return adapters <= worker.adapters and (in_pairs or worker.role == "regular")

    return _salting(lineup, needs).only((adapters, too_low, needs.pairs_since), keeps)


def takes_salt(worker: Worker, needs: Needs) -> bool:
    """An engine ignores a field that it does not know. One that has not been read yet may turn out to know it."""
    if not needs.salted_since or worker.process is None:
        return True
    return worker.address.scheme != "grpc" and worker.info.version >= needs.salted_since


def _salting(lineup: Lineup, needs: Needs) -> Lineup:
    if not needs.salted_since:
        return lineup
    return lineup.only(("salt", needs.salted_since), lambda standing: takes_salt(standing.worker, needs))


def check_salt(lineup: Lineup, needs: Needs) -> None:
    """Raises HttpError if the fleet serves, but not with a tenant's private cache."""
    salting = _salting(lineup, needs)
    if lineup.ready and not (salting.workers("regular") or (salting.workers("prefill") and salting.workers("decode"))):
        raise no_salt(needs)


def no_salt(needs: Needs) -> HttpError:
    version = ".".join(map(str, needs.salted_since))
    return HttpError(
        400, f"This tenant's cache is private, which on this route needs HTTP workers of SGLang {version}."
    )


def usable(lineup: Lineup, needs: Needs, role: Role | None) -> Lineup:
    """The workers that may get a request. If none of the role has its adapter, one of them says so in its own words."""
    able = capable(lineup, needs)
    return _salting(lineup, needs) if role is not None and not able.workers(role) else able


def splits(lineup: Lineup, needs: Needs, role: Role | None) -> bool:
    """Whether the samples of a request with n > 1 go one by one, as a pair and the gRPC bridge need."""
    return role is None or (
        not needs.plain_only and any(each.address.scheme == "grpc" for each in lineup.workers(role))
    )


def role_for(lineup: Lineup, needs: Needs, handler: str) -> Role | None:
    """In a fleet with pairs: the role of which one worker serves alone, or None for a pair. Raises HttpError."""
    able = capable(lineup, needs)
    lacking = needs.plain_only or ("This request" if handler != "pair" else _what_pairs_lack(lineup, able, needs))
    if lacking:
        if lineup.workers("regular"):
            return "regular"
        if handler == "scorer" and any(worker.info.answers_alone for worker in lineup.workers("prefill")):
            return "prefill"
        raise needs_plain_worker(lacking)
    plain = able.alone["regular"]
    stores = needs.stores and plain and able.candidates[plain[0]].endpoint.worker.info.stores_responses
    return "regular" if plain and (not able.paired or needs.prefers_plain or stores) else None


def _what_pairs_lack(lineup: Lineup, able: Lineup, needs: Needs) -> str:
    roles: tuple[Role, Role] = ("prefill", "decode")
    for role in roles:
        if (workers := lineup.workers(role)) and not able.workers(role):
            if (limit := max(worker.info.max_top_logprobs for worker in workers)) < needs.top_logprobs:
                return f"A request for more than {limit} top logprobs"
            if all(worker.info.older_than(*needs.pairs_since) for worker in workers):
                return f"Before SGLang {'.'.join(map(str, needs.pairs_since))}, {needs.feature}"
            return f"A LoRA adapter that no {role} worker has"
    return ""


def needs_plain_worker(what: str) -> HttpError:
    advice = "add one with --worker-urls"
    if what == "previous_response_id":
        advice += ", launched with --enable-response-store, or send the whole conversation in `input`"
    return HttpError(400, f"{what} needs a plain worker, which a prefill/decode pair cannot stand in for: {advice}.")
