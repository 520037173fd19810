"""Which workers may serve now, and which may be paired. This module does no I/O."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Final

from ..args import RouterArgs
from ..policies import Target
from ..protocol.faults import spelled_label
from ..roles import ROLE_NAMES, Role
from .cohorts import Cohort, form_cohorts, mismatch, other_role
from .ledger import Label, Ledger
from .reasons import FAIL, WAIT, Reason, Reasons, first_why
from .worker import Endpoint, Worker

Targets = tuple[Target, ...]

# A role, or a cohort, is as well off as its best worker.
_NONE: Final = 0
_EXPECTED: Final = 1
_LAST_RESORT: Final = 2
_IN_SERVICE: Final = 3
_MAX_NARROWED: Final = 1024
_UNREAD: Final = Label(None, None)


def _place(reason: Reason) -> int:
    return reason.value


class Standing:
    """All that decides whether one worker serves: its own reasons, and those that follow from the other workers."""

    def __init__(self, worker: Worker, ledger: Ledger) -> None:
        self.worker = worker
        self.reasons: Reasons = dict(worker.reasons)
        self.weights = self.label = _UNREAD
        self.cohort: object = None
        self.lasting_state, self.since = "", 0.0  # It has been in this state since this Unix time.
        self.style = worker.info.style
        if worker.process is not None:
            self.weights, self.label = ledger.weights(worker.process), ledger.label(worker.process)
            if fence := ledger.fence(worker.process):
                self.reasons[Reason.FENCED if fence.relayed else Reason.BEHIND] = fence.why
            elif version := ledger.owed_version(worker.process):
                self.reasons[Reason.MISLABELLED] = f"it has not yet taken the label of its weights, {version}"
        self.is_fenced = Reason.FENCED in self.reasons or Reason.BEHIND in self.reasons
        # Its answers should carry this label. Several tokenizer processes do not agree on one.
        version = self.label.version if worker.info.tokenizers == 1 else None
        self.carried = None if version is None else spelled_label(version)

    def add(self, reason: Reason, why: str) -> None:
        self.reasons[reason] = why

    def join(self, cohort: object) -> None:
        self.cohort = cohort

    @property
    def why(self) -> str | None:
        return first_why(self.reasons)

    @property
    def state(self) -> str:
        """The word "serving", or the name of its first reason."""
        return min(self.reasons, key=_place).name.lower() if self.reasons else "serving"

    def follow(self, earlier: "Standing | None", now: float) -> None:
        """A new reading is too short to count as a change."""
        self.lasting_state = self.state if earlier is None or self.state != "rechecking" else earlier.lasting_state
        self.since = earlier.since if earlier is not None and earlier.lasting_state == self.lasting_state else now

    @property
    def grade(self) -> int:
        if not self.reasons:
            return _IN_SERVICE
        if not FAIL.isdisjoint(self.reasons):
            return _NONE
        return _LAST_RESORT if WAIT.isdisjoint(self.reasons) else _EXPECTED


class Candidate:
    """An endpoint on offer. For a prefill endpoint, `partners` are the decode targets that it may be paired with."""

    def __init__(self, endpoint: Endpoint, standing: Standing, partners: Targets) -> None:
        self.endpoint = endpoint
        self.standing = standing
        self.partners = partners


class Lineup:
    """A snapshot of who may serve. The fleet makes a new one after any change, so a request only has to choose.

    A prefill worker is offered only together with partners of its own cohort. Equal tuples of targets are the same
    object from one lineup to the next, which policies rely on.
    """

    def __init__(self, standings: list[Standing], disaggregated: bool, known: dict[Targets, Targets]) -> None:
        self.standings = {standing.worker: standing for standing in standings}
        self.candidates: dict[Target, Candidate] = {}
        self.shaky = [each.worker for each in standings if each.worker.engine.legs.is_shaky]
        self.needs_auth = [each.worker for each in standings if each.worker.needs_auth]
        self.adapters = frozenset([name for each in standings for name in each.worker.adapters])
        self.top_logprob_limits = {each.worker.info.max_top_logprobs for each in standings}
        self.known: dict[Targets, Targets] = {}
        self._earlier = known
        self._disaggregated = disaggregated
        self._narrowed: dict[object, Lineup] = {}
        self._without: dict[tuple[int, tuple[Worker, ...]], Targets] = {}
        self._roles: dict[Role, list[Standing]] = {role: [] for role in ROLE_NAMES}
        for standing in standings:
            self._roles[standing.worker.role].append(standing)
        self.alone = {role: self._offer(members, ()) for role, members in self._roles.items()}
        self.prefill, pair_grade = self._offer_pairs()
        plain_grade = _grade(self._roles["regular"])
        self.paired = disaggregated and pair_grade >= plain_grade  # Generation goes to pairs.
        self._grade = pair_grade if self.paired else plain_grade

    def _offer(self, members: list[Standing], partners: Targets) -> Targets:
        grade = max(_grade(members), _LAST_RESORT)
        offered = [
            Candidate(endpoint, each, partners)
            for each in members
            if each.grade == grade
            for endpoint in each.worker.endpoints
        ]
        self.candidates.update({candidate.endpoint.target: candidate for candidate in offered})
        return self._intern(tuple([candidate.endpoint.target for candidate in offered]))

    def _intern(self, targets: Targets) -> Targets:
        return self.known.setdefault(targets, self._earlier.get(targets, targets))

    def _offer_pairs(self) -> tuple[Targets, int]:
        prefills, decodes = _by_cohort(self._roles["prefill"]), _by_cohort(self._roles["decode"])
        grades = {cohort: min(_grade(members), _grade(decodes[cohort])) for cohort, members in prefills.items()}
        best = max(grades.values(), default=_NONE)
        if best < _LAST_RESORT:
            return (), min(_grade(self._roles["prefill"]), _grade(self._roles["decode"]), _EXPECTED)
        offered: list[Target] = []
        for cohort, grade in grades.items():
            if grade == best:
                offered += self._offer(prefills[cohort], self._offer(decodes[cohort], ()))
        return self._intern(tuple(offered)), best

    def workers(self, role: Role) -> list[Worker]:
        return [each.worker for each in self._roles[role]]

    def peers(self, worker: Worker) -> list[Worker]:
        """The other workers of its role that are in service."""
        return [each.worker for each in self._roles[worker.role] if not each.reasons and each.worker is not worker]

    @property
    def ready(self) -> bool:
        """Whether generation is served by workers in service, or waits for some that are expected back."""
        return self._grade in (_IN_SERVICE, _EXPECTED)

    def needed(self, role: Role | None) -> list[Standing]:
        """The workers that could serve a request for this role. None stands for generation, wherever that goes."""
        if role is None and self.paired:
            return self._roles["prefill"] + self._roles["decode"]
        return self._roles[role or "regular"]

    def expects(self, role: Role | None) -> bool:
        """Whether a request that finds no worker should wait for one."""
        return (self._grade if role is None else _grade(self._roles[role])) == _EXPECTED

    def shortage(self, role: Role | None) -> str:
        """Why a request finds no worker."""
        pair: tuple[Role, Role] = ("prefill", "decode")
        role = role or (min(pair, key=lambda each: _grade(self._roles[each])) if self.paired else "regular")
        reasons = dict.fromkeys([each.why or "it has no partner" for each in self._roles[role]])
        return f"No {ROLE_NAMES[role]} worker can serve: {'; '.join(list(reasons)[:3]) or 'none has been added'}."

    def only(self, key: object, keeps: Callable[[Standing], bool]) -> "Lineup":
        """The lineup of the workers that a request can use. Calls with one `key` must keep the same ones."""
        if key not in self._narrowed:
            if len(self._narrowed) >= _MAX_NARROWED:
                self._narrowed.clear()
            kept = [each for each in self.standings.values() if keeps(each)]
            whole = len(kept) == len(self.standings)
            self._narrowed[key] = self if whole else Lineup(kept, self._disaggregated, self.known)
        return self._narrowed[key]

    def without(self, targets: Targets, workers: tuple[Worker, ...]) -> Targets:
        """`targets`, which must be one of this lineup's, less those of `workers`."""
        key = id(targets), workers
        if key not in self._without:
            kept = [target for target in targets if self.candidates[target].endpoint.worker not in workers]
            self._without[key] = targets if len(kept) == len(targets) else tuple(kept)
        return self._without[key]


def line_up(
    workers: Collection[Worker],
    model: str | None,
    ledger: Ledger,
    args: RouterArgs,
    disaggregated: bool,
    earlier: Lineup | None,
) -> Lineup:
    standings, ours = [Standing(worker, ledger) for worker in workers], serving(workers, model)
    for each in standings:
        if model and (theirs := each.worker.info.model) and each.worker not in ours:
            advice = "serve both with --enable-igw or, if they are the same, give the workers one --served-model-name"
            each.add(Reason.UNFIT, f"it serves the model {theirs!r}, but the fleet serves {model!r}; {advice}")
    _pair([each for each in standings if each.worker.role != "regular"], args.same_weights)
    return Lineup(standings, disaggregated, earlier.known if earlier else {})


def serving(workers: Collection[Worker], model: str | None) -> set[Worker]:
    """The workers of this model. An update from disk renames a worker, and others may be launched with the new name."""
    names = {model, *[each.served_name for each in workers if each.info.model == model]} - {None}
    return {each for each in workers if each.info.model in names or each.served_name in names}


def _pair(standings: list[Standing], same_weights: list[str]) -> None:
    kinds = {
        each: (each.worker.role, Cohort.of(each.weights, each.label, each.worker.info, same_weights))
        for each in standings
        if each.grade != _NONE and not each.is_fenced
    }
    distinct = dict.fromkeys(kinds.values())
    cohorts = form_cohorts(set(distinct))
    for each, (role, own) in kinds.items():
        if (role, own) in cohorts:
            each.join(cohorts[role, own])
        elif others := [mismatch(own, cohort) for their_role, cohort in distinct if their_role != role]:
            lack = f"no {other_role(role)} worker is like it"
            if all(others):
                each.add(Reason.MISMATCHED, f"{lack}: {others[0]}")
            else:
                release = ".".join(map(str, own.release))
                like = f"weight_version {each.label.version}, model_path {each.label.path} and SGLang {release}"
                each.add(Reason.UNPAIRED, f"{lack}, with {like}")


def _grade(members: list[Standing]) -> int:
    return max([each.grade for each in members], default=_NONE)


def _by_cohort(members: list[Standing]) -> defaultdict[object, list[Standing]]:
    cohorts: defaultdict[object, list[Standing]] = defaultdict(list)
    for each in members:
        if each.cohort is not None:
            cohorts[each.cohort].append(each)
    return cohorts
