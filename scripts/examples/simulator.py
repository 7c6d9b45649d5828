"""A simulator behind a websocket, and the async env that talks to it. Each connection is one CartPole."""

import json
from contextlib import asynccontextmanager, suppress

import gymnasium
import numpy as np
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed


@asynccontextmanager
async def open_simulator():
    """Serve on a free loopback port, and give its address."""

    async def simulate(connection):
        with gymnasium.make("CartPole-v1") as env, suppress(ConnectionClosed):
            async for message in connection:
                request = json.loads(message)
                result = (
                    env.step(request["action"]) if "action" in request else env.reset(seed=request["seed"])
                )
                await connection.send(json.dumps([result[0].tolist(), *result[1:]]))

    async with serve(simulate, "127.0.0.1", 0) as server:
        yield f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"


class RemoteCartPole:
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, connection):
        self.connection = connection

    async def reset(self, *, seed=None):
        return await self.request(seed=seed)

    async def step(self, action):
        return await self.request(action=int(action))

    async def close(self):
        await self.connection.close()

    async def request(self, **request):
        await self.connection.send(json.dumps(request))
        observation, *rest = json.loads(await self.connection.recv())
        return np.array(observation, np.float32), *rest


async def connect_env(url):
    """The factory. After a lost connection or a timeout, asyncrl calls it again."""
    return RemoteCartPole(await connect(url, proxy=None))
