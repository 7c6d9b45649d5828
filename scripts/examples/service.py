"""A web service that trains while it serves.

    python scripts/examples/service.py --port 8000
    curl -N localhost:8000/events
    curl localhost:8000/act --json '[0.0, 0.1, 0.02, -0.1]'
    curl -X POST localhost:8000/pause     # also /resume and /stop

It needs fastapi, uvicorn and websockets.
"""

import argparse
from contextlib import asynccontextmanager
from typing import Annotated

import msgspec
import uvicorn
from fastapi import Body, FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from simulator import connect_env, open_simulator

import asyncrl


@asynccontextmanager
async def lifespan(app):
    async with open_simulator() as url:
        config = asyncrl.Config(env=connect_env, env_config={"url": url}, run_dir="runs/service")
        async with asyncrl.open_trainer(config) as app.state.trainer:
            yield


app = FastAPI(lifespan=lifespan)


@app.get("/events")
async def events():
    """Server-sent events, until the run is over."""
    lines = (b"data: %s\n\n" % msgspec.json.encode(event) async for event in app.state.trainer.events())
    return StreamingResponse(lines, media_type="text/event-stream")


@app.post("/act")
async def act(observation: Annotated[list[float], Body()]):
    policy = app.state.trainer.policy
    try:
        return {"action": int(policy.act(observation)), "version": policy.version}
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


@app.post("/pause")
async def pause():
    await app.state.trainer.pause()


@app.post("/resume")
async def resume():
    await app.state.trainer.resume()


@app.post("/stop")
async def stop():
    """End the training. The last policy is still served."""
    app.state.trainer.stop()
    return msgspec.to_builtins(await app.state.trainer.wait())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train on websocket envs, and serve the newest policy.")
    parser.add_argument("--port", type=int, default=8000)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, timeout_graceful_shutdown=1)
