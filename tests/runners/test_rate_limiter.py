import asyncio
from types import SimpleNamespace

from hypothesis import given, settings, strategies as st

from asyncrl.runners.rate_limiter import RateLimiter

ENVS, BATCHES = 4, 3
EVENTS = ["run"] * 4 + ["finish"] * 3 + ["learn", "lose_step", "drop_held", "crash"]


class Model:
    """A learner and its runners. A runner's loop is a generator, which yields where the real one awaits."""

    def __init__(self, batch_steps, max_lag, runners):
        self.batch_steps, self.max_lag = batch_steps, max_lag
        self.version = self.sent = self.most_recorded = 0
        self.limiter = RateLimiter()
        self.limiter.start(batch_steps, max_lag, BATCHES)
        self.runners = [SimpleNamespace(wake=asyncio.Event(), loop=None) for _ in range(runners)]
        for runner in self.runners:
            self.crash(runner)

    def loop(self, runner):
        def update(sent=0):
            limiter.update(steps, in_flight=runner.in_flight, held=runner.held, sent=sent)
            self.most_recorded = max(self.most_recorded, self.sent + sum(r.held for r in self.runners))

        limiter = self.limiter
        with limiter.register(runner.wake) as steps:
            while True:
                runner.in_flight -= runner.finished + runner.lost
                runner.held = (0 if runner.drops else runner.held) + runner.finished
                runner.finished = runner.lost = runner.drops = 0
                update()
                runner.in_flight += min(limiter.allowance, ENVS - runner.in_flight)
                update()
                yield
                while sent := min(limiter.sendable, runner.held):
                    rest_of_batch = self.batch_steps - self.sent % self.batch_steps
                    assert sent <= rest_of_batch <= sum(r.held for r in self.runners)
                    self.sent += sent
                    runner.held -= sent
                    update(sent)
                    yield
                while not runner.wake.is_set():
                    assert not (limiter.allowance and runner.in_flight < ENVS), "it could issue a step"
                    assert not (limiter.sendable and runner.held), "it could send"
                    yield
                runner.wake.clear()

    def crash(self, runner):
        if runner.loop:
            runner.loop.close()
        vars(runner).update(in_flight=0, held=0, finished=0, lost=0, drops=0, loop=self.loop(runner))

    def apply(self, event, index):
        runner = self.runners[index % len(self.runners)]
        if event == "run":
            next(runner.loop)
        elif event == "crash":
            self.crash(runner)
        elif event == "learn" and self.sent >= (self.version + 1) * self.batch_steps:
            self.version += 1
            self.limiter.advance()
        elif event != "learn" and runner.finished + runner.lost < runner.in_flight:
            runner.finished += event == "finish"
            runner.lost += event != "finish"
            runner.drops |= event == "drop_held"
            runner.wake.set()  # as its pool would
        issued = self.sent + sum(r.held + r.in_flight for r in self.runners)
        assert issued <= (self.version + self.max_lag + 1) * self.batch_steps
        assert self.limiter.env_steps == min(self.most_recorded, BATCHES * self.batch_steps)


@settings(max_examples=200)
@given(st.integers(1, 6), st.integers(0, 2), st.integers(1, 3), st.randoms(use_true_random=True))
def test_any_interleaving_keeps_the_lag_bound_and_reaches_the_total(batch_steps, max_lag, runners, random):
    model = Model(batch_steps, max_lag, runners)
    for _ in range(random.randrange(150)):
        model.apply(random.choice(EVENTS), random.randrange(runners))
    without_faults = [(event, index) for event in ("run", "finish", "learn") for index in range(runners)]
    for event, index in without_faults * 100:
        model.apply(event, index)
    assert (model.version, model.sent, model.limiter.allowance) == (BATCHES, BATCHES * batch_steps, 0)
