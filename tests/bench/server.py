"""A tailrace server on loopback, for the benchmarks to drive. Needs Linux."""

import http.client
import json
import os
import socket
import subprocess
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

RELEASE_BINARY = Path(__file__).parents[2] / "target/release/tailrace"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MIB = 1 << 20
# The variables that say where compiled CUDA kernels are kept.
KERNEL_CACHES = ["XDG_CACHE_HOME", "CUDA_CACHE_PATH", "MLX_PTX_CACHE_DIR"]


class Refused(Exception):
    def __init__(self, status: int, body: str) -> None:
        super().__init__(f"{status}: {body}")
        self.status = status


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    @contextmanager
    def open(
        self, route: str, body: Json | bytes | None = None, encoding: str | None = None, timeout: float = 1800
    ) -> Iterator[http.client.HTTPResponse]:
        """Leaving the block hangs up, whatever is left unread."""
        payload = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | ({"Content-Encoding": encoding} if encoding else {})
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)) as connection:
            connection.request("GET" if body is None else "POST", route, payload, headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise Refused(response.status, response.read().decode())
                yield response

    def post(self, route: str, body: Json | bytes, encoding: str | None = None) -> Json:
        with self.open(route, body, encoding) as response:
            reply: Json = json.load(response)
        return reply

    def stream(self, route: str, body: Json) -> Generator[Json, None, None]:
        """Each chunk as it arrives. A stream that fails, or ends without its marker, raises."""
        with self.open(route, body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise Refused(500, json.dumps(chunk))
                    yield chunk
        raise Refused(500, "the stream ended early")

    def token_times(self, prompt: list[int], count: int, **fields: object) -> list[float]:
        """When each token arrives. Scores make every token a chunk of its own, even half a character."""
        body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "temperature": 0, "logprobs": 0} | fields
        return [time.perf_counter() for _ in self.stream(COMPLETIONS, body)]

    def tokenize(self, text: str) -> list[int]:
        tokens: list[int] = self.post("/tokenize", {"prompt": text})["tokens"]
        return tokens

    def metric(self, name: str) -> float:
        with self.open("/metrics") as response:
            lines = response.read().decode().splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"tailrace_{name} "))

    def resident_bytes(self, field: str = "VmRSS") -> int:
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    def peak_resident_bytes(self) -> int:
        """Since the process started, so loading is included."""
        return self.resident_bytes("VmHWM")

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def is_ready(self) -> bool:
        try:
            with self.open("/health"):
                return True
        except (OSError, Refused):
            return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port


@contextmanager
def running(command: list[str], port: int, variables: dict[str, str], log: int | None = None) -> Iterator[Server]:
    """Any server whose `/health` answers once it is ready."""
    with subprocess.Popen(command, env=os.environ | variables, stderr=log) as process:
        try:
            server = Server(port, process.pid)
            while not server.is_ready():
                if process.poll() is not None:
                    raise RuntimeError(f"`{' '.join(command)}` ended with status {process.returncode} while loading")
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()


@contextmanager
def serve(
    binary: Path, model: Path | str, flags: str = "", variables: dict[str, str] | None = None, stalled_log: bool = False
) -> Iterator[Server]:
    """A stalled log is a pipe that nobody reads, with lines for every request.

    Speculation is off unless the flags turn it on: replies to made-up prompts repeat themselves, and would flatter it.
    """
    port = free_port()
    level, log = ("info", subprocess.PIPE) if stalled_log else ("warn", None)
    command = [str(binary.resolve()), "serve", "--model", str(model), "--port", str(port), "--log-level", level]
    with running(command + flags.split(), port, {"TAILRACE_SPECULATE": "off"} | (variables or {}), log) as server:
        yield server


def download(binary: Path, model: str) -> Path:
    return Path(subprocess.check_output([binary, "download", "--model", model], text=True).strip())
