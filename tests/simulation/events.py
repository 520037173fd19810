"""What admins, trainers and bad luck do to a fleet. Each is a script for `World.spawn`."""

from contextlib import contextmanager

from .scenario import Ask, Prompts
from .workers import Worker


@contextmanager
def _excusing(run, workers, *reasons):
    """These workers may be out for these reasons, until the routers have had time to see the end of the block."""
    excuses = [(worker.url, reason) for worker in workers for reason in reasons]
    run.excuses.update(excuses)
    yield
    run.world.timeline.at(run.world.time() + 25, lambda: run.excuses.subtract(excuses))


def _expect_aborts(run, on=None):
    for record in run.open:
        if not record.ask.model and (on is None or any(worker is on for worker, _, _ in record.legs)):
            record.may_be_aborted = True


def _tell_engines(run, handler, **body):
    for worker in run.workers:
        if worker.fault not in ("dies", "hangs", "freezes"):
            getattr(worker.server, handler)(body)


def cordon(run, worker):
    with _excusing(run, [worker], "CORDONED"):
        run.drained += [worker] * run.scenario.resumes
        yield run.admin(f"/workers/127.0.0.1:{worker.port}/cordon", deadline_secs=0.5 if run.scenario.resumes else None)
        yield run.rng.uniform(1, 20)
        yield run.admin(f"/workers/127.0.0.1:{worker.port}/uncordon")


def remove_and_add(run, worker):
    with _excusing(run, [worker], "DOWN"):
        yield run.admin(f"/workers/127.0.0.1:{worker.port}", method="DELETE")
        yield run.rng.uniform(1, 20)
        yield run.admin("/workers", url=worker.url, worker_type=worker.role)


def pause(run, worker):
    with _excusing(run, run.workers, "PAUSED", "REFUSED_CALL", "SUSPENDED"):
        if (yield run.admin("/pause_generation", mode="in_place")).status != 409:
            yield run.rng.uniform(1, 100)
            yield run.admin("/continue_generation")


def pause_one(run, worker):
    with _excusing(run, [worker], "SUSPENDED", "PAUSED"):
        yield run.admin(f"/workers/127.0.0.1:{worker.port}/pause_generation", mode="abort")
        _expect_aborts(run, worker)
        yield run.rng.uniform(1, 20)
        yield run.admin(f"/workers/127.0.0.1:{worker.port}/continue_generation")


def update(run, worker):
    number = run.weights + 1
    with _excusing(run, run.workers, "RECHECKING"):
        yield run.admin("/update_weights_from_disk", model_path=f"/v{number}", weight_version=f"v{number}")
    run.weights += any(each.engine.weights == f"w{number}" for each in run.workers)


def direct_pause(run, worker):
    """A trainer pauses all engines or only one, for longer than a hung engine is waited for."""
    workers = run.rng.choice([run.workers, [worker]])
    with _excusing(run, workers, "PAUSED"):
        for each in workers:
            each.server.on_pause_generation({"mode": "in_place"})
        yield run.rng.uniform(1, 120)
        for each in workers:
            each.server.on_continue_generation({})


def direct_update(run, worker):
    with _excusing(run, run.workers, "PAUSED", "UNPAIRED", "BEHIND"):
        _expect_aborts(run)
        _tell_engines(run, "on_pause_generation", mode="abort")
        yield 0.1
        _expect_aborts(run)
        run.weights += 1
        for each in run.workers:
            yield 1
            each.server.load(run.weights if each.fault not in ("hangs", "freezes") else 0)
        yield 3
        _tell_engines(run, "on_continue_generation")


def abort_one(run, worker):
    for _ in range(run.rng.choice([1, 1, 5])):
        if jobs := [job for job in worker.engine.jobs if job.stage is not None]:
            worker.engine.abort(run.rng.choice(jobs))
        yield 4


def abort_all(run, worker):
    """A trainer in slime's manner aborts each engine until that is idle, and then waits for its requests."""
    waiting = [record for record in run.open if record.sent_at < run.world.time() - 0.01 and not record.ask.model]
    running = [record for record in waiting if record.legs]
    run.rollout_ends.append((run.world.time(), waiting, len(running)))
    for _ in range(3):
        _expect_aborts(run)
        _tell_engines(run, "on_abort_request", abort_all=True)
        yield 0.02
        _expect_aborts(run)
        if not any(each.engine.jobs for each in run.workers):
            break
        yield 3


def add_a_misfit(run, worker):
    """It has another checkpoint under the fleet's name, or pages that its partners would die of."""
    if worker.role != "plain":
        settings = run.rng.choice([{"model_path": "/other"}, {"page_size": 64}])
        misfit = Worker(run, 30099, worker.role, worker.spec, **settings)
        run.misfits.append(misfit)
        yield run.admin("/workers", url=misfit.url, worker_type=misfit.role)
        yield 10
        yield run.admin("/workers/127.0.0.1:30099", method="DELETE")


def lose_a_rank(run, worker):
    """Such an engine was launched with --elastic-ep-backend."""
    if worker.spec.ranks > 1:
        worker.engine.lost_ranks.add(1)
    yield 0


def stop_the_router(run, worker):
    seconds = run.rng.choice([3, 20, 70])
    run.world.stop_routers(seconds)
    yield seconds


def call(run, name, worker):
    began = run.world.time()
    yield from globals()[name.replace(" ", "_")](run, worker)
    run.disturbances.append((began, run.world.time()))


def fault(run, name, worker):
    """Other clients go on sending short prompts, so that there is evidence. Later the worker is mended."""
    prompts, patience = Prompts(run.rng, first=10**6), run.rng.choice([4, float("inf")])
    worker.fall_sick(name)
    began, lasts = run.world.time(), run.rng.choice([10, 100] if name == "hangs" else [10])
    while run.world.time() < began + 400 and not (run.out_at and run.world.time() > run.out_at + lasts):
        if run.world.time() < began + 200:
            run.plan(Ask(prompts.request(0, (), 100, 20), patience=patience))
        yield run.rng.expovariate(1 if run.out_at else 3)
    while run.running_calls:
        yield 1
    run.recovered_at = run.world.time()
    worker.recover()
