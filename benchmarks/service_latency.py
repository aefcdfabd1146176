"""The server's answer times, with 20 clients, 10,000 stored runs and an evaluation going.

Run as `python -m benchmarks.service_latency [RUNS]`. No client pauses between its requests.
"""

import asyncio
import itertools
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from benchmarks.timing import print_table
from evalsvc.api.runs import import_evidence
from evalsvc.store.evidence import Evidence
from evalsvc.store.store import Store
from tests.service.processes import Server, until
from tests.store import samples
from tests.support import random_checkpoint

CLIENTS, SECONDS, NEW_RUNS = 20, 15, 3


def fill(db: Path, runs: int) -> None:
    folder = db.with_name("to-import")
    folder.mkdir()
    for number in range(runs):
        (folder / f"{number}.json").write_text(Evidence.of(samples.run(number)).text())
    import_evidence([folder], db)


async def client(
    server: Server, requests: list[tuple[str, str]], seconds: dict[str, list[float]]
) -> None:
    """Plain HTTP/1.1, since a client library would cost more than the server that it measures."""
    address = urlsplit(server.url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    headers = f"host: {address.netloc}\r\nauthorization: Bearer {server.token}\r\n\r\n"
    end = time.perf_counter() + SECONDS
    for name, path in itertools.cycle(requests):
        if (start := time.perf_counter()) > end:
            break
        writer.write(f"GET {path} HTTP/1.1\r\n{headers}".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
        seconds[name].append(time.perf_counter() - start)
    writer.close()


def add_runs(db: Path) -> None:
    """Each makes the server read its list again."""
    for number in range(NEW_RUNS):
        time.sleep(SECONDS / (NEW_RUNS + 1))
        Store(db).commit(samples.run(number), samples.episodes())


async def load(server: Server, job: str) -> dict[str, list[float]]:
    requests = [
        ("newest 50 runs", "/api/runs"),
        ("filtered and sorted runs", "/api/runs?env=cartpole&path=step-0000&order=score&offset=99"),
        ("job status", f"/api/jobs/{job}"),
        ("job list", "/api/jobs"),
    ]
    seconds: dict[str, list[float]] = defaultdict(list)
    turns = [requests[n % 4 :] + requests[: n % 4] for n in range(CLIENTS)]
    await asyncio.gather(
        asyncio.to_thread(add_runs, server.db), *(client(server, one, seconds) for one in turns)
    )
    return seconds


def measure(db: Path, runs: int) -> None:
    checkpoint = random_checkpoint(db.with_name("agent.pt"), "ALE/Breakout-v5")
    with Server(db) as server:
        assert server.http.get("/api/runs").json()["total"] == runs
        job = server.start(checkpoint, episodes=10_000, max_steps=200, no_cache=True)
        before = server.playing(job)
        seconds = asyncio.run(load(server, job))
        until(lambda: server.job(job)["progress"]["done"] > before)
        server.http.post(f"/api/jobs/{job}/cancel")
    print_table(
        ("Request", "Count", "p50 ms", "p95 ms", "p99 ms"),
        (
            (name, len(times), *np.percentile(np.array(times) * 1000, [50, 95, 99]).round(1))
            for name, times in seconds.items()
        ),
    )


def main(runs: int = 10_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        fill(db := Path(folder, "evalsvc.duckdb"), runs)
        measure(db, runs)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
