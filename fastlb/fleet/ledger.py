"""Which weights each engine process holds, and so which processes are fenced. This module does no I/O."""

import secrets
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..formats.records import SavedLedger, SavedProcess, Serial

DEFAULT = "default"  # An engine has this label until someone gives it another.
_OURS = "fastlb-"  # The router's own labels start with this.
PARTIAL = _OURS + "partial"  # The router puts this label on a worker whose weights must not serve.
_UNSURE = _OURS + "unsure"  # The ledger notes this where it cannot know a worker's version or checkpoint.
_MAX_DEPARTED = 4096
_MADE_UP = "made-up-"


def made_up_serial() -> Serial:
    """For an engine that gives no proof of which process it is. No other router will know the process by this."""
    return _MADE_UP + secrets.token_hex(6)


def is_made_up(serial: Serial) -> bool:
    return str(serial).startswith(_MADE_UP)


class Label(NamedTuple):
    """An engine's `weight_version` and `model_path`, or what an update says of them."""

    version: str | None
    path: str | None

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Label":
        version, path = fields.get("weight_version"), fields.get("model_path")
        return cls(version if isinstance(version, str) else None, path if isinstance(path, str) else None)

    @property
    def is_named(self) -> bool:
        """Whether a person or a trainer chose the version, which then identifies the weights wherever they lie."""
        return self.version is not None and self.version != DEFAULT and not self.version.startswith(_OURS)


class Process(NamedTuple):
    """One run of an engine. A restart makes a new process at the same URL."""

    url: str
    serial: Serial
    launch: Label
    started: float


class Fence(NamedTuple):
    why: str
    # An update through the router is the cause, and requests that find no other worker fail. Otherwise a trainer that
    # updates the engines directly is expected to mend it, and they wait.
    relayed: bool
    in_labels: bool = False  # A new router would find this fence from the labels as they are.


Result = Literal["took", "refused", "unsure"]  # A worker that "refused" a batch has not changed.

_MISSED = Fence("it missed a weight update that other workers took", relayed=True)
_PARTIAL = Fence("it took only part of a weight update", relayed=True)
_MARKED = Fence(f"its label is {PARTIAL}: it missed a weight update, or took only part of one", relayed=True)
_UNKNOWN = Fence(
    "its last weight update is not known to be the one that the other workers took; give both one weight_version",
    relayed=True,
)


@dataclass(eq=False)
class _Entry:
    """What the ledger knows of one process."""

    process: Process
    reported: Label  # The engine says this of itself.
    label: Label  # The engine should say this, unless it is fenced.
    # Processes may be paired only if this is equal. It has a path only if an update changed that and not the version.
    weights: Label
    fence: Fence | None = None
    staged: Label | None = None  # While fenced it took the update with this label, which its peers may take too.
    # Until it is known to carry PARTIAL, a fenced process may report these versions without having been updated again.
    stale: set[str | None] = field(default_factory=set)
    relayed: bool = False  # It has taken an update through the router.
    member: bool = True
    changed_at: int = 0

    @property
    def updated(self) -> bool:
        return self.relayed or self.label != self.process.launch


@dataclass(eq=False)
class Sync:
    """One update through the router, from its first call to its last. Only the ledger changes it."""

    named: Process | None  # The update is for this process alone, or else for the fleet.
    label: Label = Label(None, None)  # noqa: RUF009
    tensors: set[str] = field(default_factory=set)
    touched: set[Process] = field(default_factory=set)  # The weights of these may have changed.
    whole: set[Process] | None = None  # These took every batch so far. It is None until a batch has been taken.
    own_version: str = field(default_factory=lambda: _OURS + secrets.token_hex(6))


class Ledger:
    """Hears what the workers report and what the router relays, and derives the fences from that.

    The invariant is that two processes which are not fenced, and whose `weights` are equal, hold the same weights.
    Labels carry it across a restart of the router: each relayed update leaves a label on the workers that took all of
    it, and PARTIAL on those that did not. A direct update is believed as soon as its label is seen.
    """

    def __init__(self, changed: Callable[[], None] = lambda: None) -> None:
        self.updates = 0  # The fleet has taken this many updates through the router.
        self.clock = 0  # This advances with each change that the router makes, so that older readings can be dropped.
        self._entries: dict[str, _Entry] = {}  # Each URL has the entry of its latest process.
        self._syncs: set[Sync] = set()
        self.trained: set[str] = set()  # These tensors were sent since the last load from disk.
        self._latest: _Entry | None = None  # This process took the last update that the router relayed.
        self._changed = changed

    # Questions

    def fence(self, process: Process) -> Fence | None:
        return self._entries[process.url].fence

    def weights(self, process: Process) -> Label:
        return self._entries[process.url].weights

    def label(self, process: Process) -> Label:
        """The label of the weights that the process is known to hold."""
        return self._entries[process.url].label

    def reported(self, process: Process) -> Label:
        return self._entries[process.url].reported

    def owed_version(self, process: Process) -> str | None:
        """The `weight_version` that the engine must be given, if it has another."""
        entry = self._find(process)
        if entry is None or entry.reported.version is None or self._in_sync(process):
            return None
        if entry.fence is None:
            wanted = entry.label.version
        elif entry.fence.in_labels:
            return None
        else:
            wanted = PARTIAL
        return None if wanted == entry.reported.version else wanted

    def is_changing(self, process: Process) -> bool:
        """Whether the process holds part of an update that has not ended."""
        return any(process in sync.touched for sync in self._syncs)

    @property
    def is_syncing(self) -> bool:
        return bool(self._syncs)

    def unproven(self) -> Iterator[tuple[Process, list[Process]]]:
        """Each fenced process that may have taken the same update as serving ones, with no version to show it.

        An equal path shows nothing, since the files may have changed, and nor does an equal count of updates.
        """
        for entry in self._members():
            if staged := entry.staged:
                peers = [peer.process for peer in self._serving() if _may_match(staged, peer.label)]
                if peers:
                    yield entry.process, peers

    # What workers report

    def join(self, process: Process, label: Label) -> None:
        """A worker was added, has restarted, or answers again after it was down."""
        earlier = self._entries.get(process.url)
        if earlier is not None and earlier.process.serial == process.serial:
            entry, earlier.member, earlier.process = earlier, True, process
            self.observe(process, label, self.clock)
        else:
            # A new model_path tells these weights apart, since the update that set it may have kept the old version.
            # A version that a router made up is new with each update, and so needs no path beside it.
            moved = label.path != process.launch.path and not (label.version or "").startswith(_OURS)
            weights = self._twin_weights(label) or Label(label.version, label.path if moved else None)
            entry = self._entries[process.url] = _Entry(process, label, label, weights, changed_at=self.clock)
            if label.version == PARTIAL:
                self._set_fence(entry, _MARKED)
            for other in self._serving():
                if _is_behind(other, entry):
                    self._set_fence(other, _behind(entry))
        predecessor = earlier if earlier and earlier.member and earlier.updated else None
        witnesses = filter(None, (self._latest, predecessor, *self._members()))
        if entry.fence is None and (ahead := next((each for each in witnesses if _is_behind(entry, each)), None)):
            self._set_fence(entry, _behind(ahead))
        self._changed()

    def _twin_weights(self, label: Label) -> Label | None:
        return next((peer.weights for peer in self._serving() if peer.label == label), None)

    def leave(self, url: str) -> None:
        """A worker was removed. Its entry stays, so that leaving and joining again lifts no fence."""
        if entry := self._entries.get(url):
            entry.member = False
            departed = [each for each in self._entries.values() if not each.member]
            for each in departed[:-_MAX_DEPARTED]:
                del self._entries[each.process.url]

    def observe(self, process: Process, label: Label, asked_at: int) -> bool:
        """Take a label that was asked for when `clock` was `asked_at`. Returns whether it shows a direct update."""
        entry = self._find(process)
        if entry is None or label == entry.reported or asked_at < entry.changed_at or self._in_sync(process):
            return False
        before, entry.reported = entry.reported, label
        if label.version == PARTIAL:
            entry.stale.clear()
            if entry.fence is None:
                self._set_fence(entry, _MARKED)
        elif entry.fence is not None and label.version in entry.stale:
            return False
        else:
            weights = Label(label.version, label.path if label.version == before.version else None)
            self._clear(entry, label, self._twin_weights(label) or weights)
            self._admit_staged()
        self._changed()
        return True

    # What the router does

    def relabelled(self, process: Process, version: str) -> None:
        if entry := self._find(process):
            self._report(entry, entry.reported._replace(version=version))
            entry.stale.clear()
            self._changed()

    def rename(self, processes: list[Process], version: str) -> None:
        """These processes took a new label, and kept their weights."""
        for entry in self._find_all(processes):
            if entry.reported.version is not None:
                self._report(entry, entry.reported._replace(version=version))
                self._clear(entry, entry.reported, Label(version, None))
        self._changed()

    def readmit(self, process: Process, like: Process | None = None) -> None:
        """Someone vouches that a fenced process holds the weights of `like`, or else those of most workers."""
        entry, peers = self._find(process), list(self._serving())
        if entry is None or entry.fence is None or self.is_changing(process):
            return
        most = max(peers, key=lambda peer: sum(peer.weights == other.weights for other in peers), default=None)
        if model := (self._find(like) if like else most):
            self._follow(entry, model)
        else:
            version = entry.label.version
            version = Sync(None).own_version if version == PARTIAL else version
            self._clear(entry, entry.reported._replace(version=version), Label(version, None))
        self._changed()

    def begin(self, named: Process | None) -> Sync:
        sync = Sync(named)
        self._syncs.add(sync)
        return sync

    def name(self, sync: Sync, version: str) -> None:
        sync.label = sync.label._replace(version=version)

    def version_for(self, sync: Sync, process: Process, tensors: list[str], label: Label, last: bool) -> str | None:
        """The `weight_version` to send with a batch: the real one only if the process then holds a whole update."""
        entry = self._find(process)
        if entry is None or entry.reported.version is None:
            return None
        if last and (sync.whole is None or process in sync.whole):
            label = _combined(sync.label, label)
            if self._leads(sync, label):
                if self._can_lead(entry, sync.tensors.union(tensors), label):
                    return label.version or sync.own_version
            elif any(label.is_named and label.version == peer.label.version for peer in self._serving()):
                return label.version
        return PARTIAL

    def take_batch(
        self, sync: Sync, results: dict[Process, tuple[Result, str | None]], tensors: list[str], label: Label
    ) -> None:
        """Take each process's result for one batch, with the version that it was sent."""
        took = {process for process, (result, _) in results.items() if result == "took"}
        for process, (result, version) in results.items():
            if result != "refused":
                sync.touched.add(process)
                self.trained.update(tensors)
            if result == "took" and (entry := self._find(process)):
                self._report(entry, _combined(entry.reported, Label(version, label.path)))
            elif result == "unsure" and version is not None and (entry := self._find(process)):
                entry.stale |= {entry.reported.version, version}
                self._report(entry, entry.reported._replace(version=_UNSURE))
        if took:  # Otherwise the trainer may send the batch again.
            sync.whole = took if sync.whole is None else sync.whole & took
            sync.tensors.update(tensors)
            sync.label = _combined(sync.label, label)

    def finish(self, sync: Sync, complete: bool, spoiled: Iterable[Process] = ()) -> None:
        """End a sync after its last batch. It is `complete` if no batch was lost, and `spoiled` ones failed its end."""
        whole = self._find_all((sync.whole or set()).difference(spoiled)) if complete else []
        if not self._leads(sync, sync.label):
            for entry in whole:
                entry.fence, entry.staged, entry.relayed = _UNKNOWN, sync.label, True
        elif whole := [each for each in whole if self._can_lead(each, sync.tensors, sync.label)]:
            self._lead(sync, whole)
        self._close(sync, whole)

    def abandon(self, sync: Sync) -> None:
        if sync in self._syncs:
            self._close(sync, [])

    def _close(self, sync: Sync, whole: list[_Entry]) -> None:
        self._syncs.discard(sync)
        for entry in self._find_all(sync.touched):
            self._report(entry, entry.reported)
            if entry not in whole:
                self._set_fence(entry, _PARTIAL)
        self._admit_staged()
        self._changed()

    def _leads(self, sync: Sync, label: Label) -> bool:
        """Whether a sync sets the fleet's weights. Otherwise it is a fenced worker that tries to catch up."""
        if sync.named is None:
            return True
        named = self._find(sync.named)
        return named is not None and (named.fence is None or (label.path is not None and not any(self._serving())))

    def _can_lead(self, entry: _Entry, tensors: set[str], label: Label) -> bool:
        """A fenced process still lacks every tensor that it missed and that this sync does not send again."""
        if entry.fence is None or label.path is not None:
            return True
        return tensors >= self.trained and not self._lacks_checkpoint(entry)

    def _lacks_checkpoint(self, entry: _Entry) -> bool:
        """Whether it has missed the fleet's last load from disk. Nothing shows that a sync replaces all of that."""
        latest = self._latest or entry
        has_moved = latest.label.path != latest.process.launch.path
        return entry.label.path == _UNSURE or (has_moved and entry.label.path != latest.label.path)

    def _kept_version(self, whole: list[_Entry]) -> str | None:
        """As on one server, an update with no version keeps the trainer's last one, where that can mislead nobody.

        It would mislead if a worker with other weights still had it, or if a restart would bring it back.
        """
        labels = {each.label for each in whole if each.fence is None}
        if len({label.version for label in labels}) != 1 or not (label := labels.pop()).is_named:
            return None
        launched = (each.process.launch.version for each in self._members())
        others = (each for each in self._members() if each not in whole)
        in_use = {*launched, *(version for each in others for version in (each.reported.version, *each.stale))}
        return None if label.version in in_use else label.version

    def _lead(self, sync: Sync, whole: list[_Entry]) -> None:
        version = sync.label.version or self._kept_version(whole) or sync.own_version
        self.updates += 1
        self._latest = whole[0]
        if sync.label.path is not None:
            self.trained.clear()
        for entry in self._entries.values():
            if entry in whole:
                label = entry.reported._replace(version=entry.reported.version and version)
                self._clear(entry, label, Label(label.version, None))
                entry.relayed = True
            else:
                entry.fence = entry.fence._replace(relayed=True) if entry.fence else _MISSED
                if sync.label.path is not None:  # The path may be the one that it has, with new files.
                    entry.label = entry.label._replace(path=_UNSURE)

    def _admit_staged(self) -> None:
        for entry in self._members():
            if (staged := entry.staged) and staged.is_named and not self._in_sync(entry.process):
                twin = next((peer for peer in self._serving() if peer.label.version == staged.version), None)
                if twin is not None:
                    self._follow(entry, twin)

    # From one router to another

    def save(self) -> SavedLedger:
        """The ledger as it would be if the open syncs were abandoned, as they are if this router dies.

        Labels alone cannot tell a new router what a restarted worker has missed, once all that took an update are gone.
        """

        def saved(each: _Entry) -> SavedProcess:
            fence, staged = (_PARTIAL, None) if self.is_changing(each.process) else (each.fence, each.staged)
            labels = each.reported, each.label, each.weights
            return SavedProcess(each.process, *labels, fence, staged, frozenset(each.stale), each.relayed, each.member)

        entries = tuple(map(saved, self._entries.values()))
        return SavedLedger(self.updates, entries, saved(self._latest) if self._latest else None)

    def restore(self, saved: SavedLedger, trained: Iterable[str], members: Container[str]) -> None:
        """Take another router's ledger. The processes that only this one knows join it anew."""

        def restored(each: SavedProcess) -> _Entry:
            url, serial, launch, started = each.process
            is_member = each.member and url in members
            labels = Label(*each.reported), Label(*each.label), Label(*each.weights)
            fence, staged = each.fence and Fence(*each.fence), each.staged and Label(*each.staged)
            process = Process(url, serial, Label(*launch), started)
            return _Entry(process, *labels, fence, staged, set(each.stale), each.relayed, is_member, self.clock)

        self.clock += 1
        ours = self._entries
        self._entries = ours | {each.process[0]: restored(each) for each in saved.processes}
        latest = saved.latest and restored(saved.latest)
        self._latest = latest and (self._find(latest.process) or latest)
        self.updates, self.trained = saved.updates, set(trained)
        for own in [each for each in ours.values() if each.member]:
            if (entry := self._find(own.process)) and entry is not own:
                entry.member, entry.process = True, own.process
            else:
                self.join(own.process, own.reported)
        self._changed()

    # Entries

    def _follow(self, entry: _Entry, model: _Entry) -> None:
        self._clear(entry, Label(entry.reported.version and model.label.version, model.label.path), model.weights)
        entry.relayed = model.relayed

    def _clear(self, entry: _Entry, label: Label, weights: Label) -> None:
        entry.label, entry.weights, entry.fence, entry.staged = label, weights, None, None
        entry.stale.clear()

    def _set_fence(self, entry: _Entry, fence: Fence) -> None:
        entry.fence, entry.staged = fence, None

    def _report(self, entry: _Entry, label: Label) -> None:
        self.clock += 1
        entry.reported, entry.changed_at = label, self.clock

    def _in_sync(self, process: Process) -> bool:
        return any(sync.named in (None, process) for sync in self._syncs)

    def _find(self, process: Process) -> _Entry | None:
        entry = self._entries.get(process.url)
        return entry if entry is not None and entry.process.serial == process.serial else None

    def _find_all(self, processes: Iterable[Process]) -> list[_Entry]:
        return [entry for process in processes if (entry := self._find(process))]

    def _members(self) -> Iterator[_Entry]:
        return (entry for entry in self._entries.values() if entry.member)

    def _serving(self) -> Iterator[_Entry]:
        return (entry for entry in self._members() if entry.fence is None)


def _is_behind(entry: _Entry, other: _Entry) -> bool:
    """Whether `entry` still has its launch weights, and `other` shows that those were replaced.

    A label is written here as version and path. `entry` was launched as "default /base", and is unchanged.

        `other` was launched as   and now has     behind?
        default /base             default /base   No, unless it took an update through the router that kept its label.
        default /base             v2 /base        Yes: it was launched alike, and has been updated.
        default /base             default /new    Yes, for the same reason.
        v1 /base                  v2 /base        Yes: it has the same checkpoint, and a trainer's version.
        v1 /base, earlier         v1 /base        Yes, for the same reason.
        v1 /base, later           v1 /base        No: it starts a new cohort, and says nothing of older workers.
        v1 /other                 v2 /other       No: it has another checkpoint.

    A `entry` that was launched with a version of its own is behind only as in the second and third rows.
    """
    label, theirs = entry.label, other.process
    if other is entry or entry.updated or (label == other.label and not other.relayed):
        return False
    if other.updated and theirs.launch == label:
        return True
    is_new_cohort = not other.updated and theirs.started > entry.process.started
    same_checkpoint = label.path in (theirs.launch.path, other.label.path)
    labelled = other.label.version not in (None, DEFAULT)
    return label.version == DEFAULT and labelled and same_checkpoint and not is_new_cohort


def _behind(ahead: _Entry) -> Fence:
    theirs = ahead.label.version if ahead.label.version not in (None, DEFAULT) else ahead.label.path
    return Fence(f"it has its launch weights, while the fleet's are {theirs}", relayed=ahead.relayed, in_labels=True)


def _combined(earlier: Label, later: Label) -> Label:
    return Label(later.version or earlier.version, later.path or earlier.path)


def _may_match(update: Label, held: Label) -> bool:
    return update.path in (None, held.path) and not (update.is_named and held.is_named)
