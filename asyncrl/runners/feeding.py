"""A runner's life in training: act with the newest weights, and feed the learner's queue."""

import anyio

from asyncrl.actors.channel import Channel
from asyncrl.actors.gate import Gate
from asyncrl.actors.latest import Latest
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.episodes.codec import encode
from asyncrl.policies.policy import Weights
from asyncrl.runners.pacing import Pacer
from asyncrl.runners.runner import IDLE, Runner


async def feed(
    runner: Runner, weights: Latest[Weights], pacer: Pacer, queue: Channel[bytes], gate: Gate, busy: Stopwatch
) -> None:
    """Runs until it is cancelled, or the envs fail for good."""
    recorder = runner.recorder
    runner.pool.wake.set()
    with pacer.account(runner.pool.wake) as account:
        while True:
            busy.set(False)
            await runner.wait()
            await gate.wait()
            busy.set(True)
            # No await may come between this check and the allowance, which is for the newest weights.
            while weights.value is not None and weights.value.version != runner.actor.version:
                await runner.load(weights.value)
            if gate.closed:
                runner.pool.wake.set()
                continue
            runner.receive()
            in_flight = runner.steps_in_flight
            pacer.update(account, in_flight=in_flight, held=recorder.steps)

            # In lockstep, a reset waits like a step, or it would race with the update for its normaliser.
            if pacer.allowance or not runner.lockstep:
                runner.reset(runner.slots(IDLE))
            slots = runner.next_to_act(pacer.allowance)
            in_flight += len(slots)  # claimed before the await, during which other runners ask too
            pacer.update(account, in_flight=in_flight, held=recorder.steps)
            await runner.act(slots)

            while pacer.due and recorder.steps:
                async with pacer.sending:
                    for chunks in runner.take(pacer.due):
                        message = encode(chunks)
                        await queue.send(message, steps=chunks.steps, size=len(message))
                        pacer.update(account, in_flight=in_flight, held=recorder.steps, sent=chunks.steps)
                        await anyio.lowlevel.checkpoint()
