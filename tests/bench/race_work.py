"""The kinds of work in race.py, for any OpenAI-compatible server.

Every server gets the same greedy requests of token ids, and must generate exactly the tokens asked for.
"""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import aiohttp
from server import COMPLETIONS, Json, Refused

MODEL_NAME = "race"
TOKENS_PER_SECOND, FIRST_TOKEN, PAUSE = "tokens/s", "first token, ms", "99th-percentile pause, ms"
# No reply is long enough to close the array, so a mask is needed for every token.
ENDLESS_SCHEMA = {"type": "array", "items": {"type": "string"}, "minItems": 300}

Figures = dict[str, float]


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    tokens: int
    fields: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Timing:
    sent: float
    arrivals: list[float]
    tokens: int

    @property
    def first_token_ms(self) -> float:
        return (self.arrivals[0] - self.sent) * 1e3


@dataclass(frozen=True)
class Load:
    session: aiohttp.ClientSession
    dice: random.Random

    def prompt(self, length: int) -> list[int]:
        return self.dice.choices(range(256, 49_000), k=length)

    async def time(self, job: Job) -> Timing:
        body = {"model": MODEL_NAME, "prompt": job.prompt, "max_tokens": job.tokens, "ignore_eos": True}
        body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}} | job.fields
        timing = Timing(time.perf_counter(), [], job.tokens)
        last_event = b"{}"
        async with self.session.post(COMPLETIONS, json=body) as response:
            if response.status != 200:
                raise Refused(response.status, await response.text())
            # Parsing each event would make this client the limit, at 25,000 tokens a second.
            async for line in response.content:
                if line.startswith(b"data: {"):
                    last_event = line[6:]
                    if b'"text"' in line:
                        timing.arrivals.append(time.perf_counter())
        if (json.loads(last_event).get("usage") or {}).get("completion_tokens") != job.tokens:
            raise Refused(500, f"a reply of {job.tokens} tokens ended with {last_event!r}")
        return timing

    async def crowd(self, clients: int, jobs: list[Job]) -> Figures:
        """A client takes the next job as soon as its last one ends."""
        free = asyncio.Semaphore(clients)

        async def run(job: Job) -> Timing:
            async with free:
                return await self.time(job)

        start = time.perf_counter()
        timings = await asyncio.gather(*map(run, jobs))
        seconds = time.perf_counter() - start
        pauses = [later - earlier for timing in timings for earlier, later in pairwise(timing.arrivals)]
        return {
            TOKENS_PER_SECOND: sum(job.tokens for job in jobs) / seconds,
            FIRST_TOKEN: statistics.median(timing.first_token_ms for timing in timings),
            PAUSE: statistics.quantiles(pauses, n=100)[-1] * 1e3,
        }


async def alone(prompt_tokens: int, load: Load) -> Figures:
    timings = [await load.time(Job(load.prompt(prompt_tokens), 256)) for _ in range(3)]
    rates = [(timing.tokens - 1) / (timing.arrivals[-1] - timing.arrivals[0]) for timing in timings]
    return {
        TOKENS_PER_SECOND: statistics.median(rates),
        FIRST_TOKEN: statistics.median(timing.first_token_ms for timing in timings),
    }


async def streams(count: int, fields: Json, load: Load) -> Figures:
    runs = [await load.crowd(count, [Job(load.prompt(512), 256, fields) for _ in range(count)]) for _ in range(2)]
    return max(runs, key=lambda figures: figures[TOKENS_PER_SECOND])


async def mixed(load: Load) -> Figures:
    between = load.dice.randint
    return await load.crowd(48, [Job(load.prompt(between(100, 3000)), between(64, 384)) for _ in range(192)])


async def agents(load: Load) -> Figures:
    prefix = load.prompt(16_000)
    await load.time(Job(prefix + load.prompt(200), 2))
    return await load.crowd(64, [Job(prefix + load.prompt(200), 128) for _ in range(64)])


WORK: dict[str, Callable[[Load], Awaitable[Figures]]] = {
    "alone-512": partial(alone, 512),
    "alone-8k": partial(alone, 8_000),
    "alone-32k": partial(alone, 32_000),
    "streams-8": partial(streams, 8, {}),
    "streams-32": partial(streams, 32, {}),
    "schema-32": partial(streams, 32, {"structured_outputs": {"json": ENDLESS_SCHEMA}}),
    "streams-128": partial(streams, 128, {}),
    "mixed": mixed,
    "agents": agents,
}


async def measure(port: int, names: list[str]) -> dict[str, Figures]:
    """Work that fails has no figures, so that the table shows the gap and the rest still runs."""
    results: dict[str, Figures] = {}
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0)) as session:
        warm_up = Load(session, random.Random(0))
        await warm_up.crowd(16, [Job(warm_up.prompt(7 + 100 * index), 16) for index in range(16)])
        for name in names:
            try:
                results[name] = await WORK[name](Load(session, random.Random(name)))
            except (Refused, TimeoutError, aiohttp.ClientError) as error:
                print(f"{name} failed: {error!r}", flush=True)
    return results
