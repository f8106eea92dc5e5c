"""The three engines that cpu.py times, each behind functions that return seconds."""

import base64
import io
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from server import CHAT, COMPLETIONS, Json, Server, free_port, running, serve

QUESTION = "Describe this image."


@dataclass(frozen=True)
class Work:
    """Each stream reads `prompt` tokens and generates `generated`."""

    name: str
    streams: int
    prompt: int
    generated: int


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


@dataclass(frozen=True)
class Engine:
    """A running server. Times are a client's, so they include HTTP, sampling and detokenising."""

    server: Server

    def post(self, route: str, body: Json) -> dict[str, int]:
        usage: dict[str, int] = self.server.post(route, body | {"temperature": 0})["usage"]
        return usage

    def seconds(self, work: Work) -> float:
        def complete(stream: int) -> None:
            prompt = random.Random(stream).choices(range(100, 40_000), k=work.prompt)
            tokens = max(work.generated, 1)
            usage = self.post(COMPLETIONS, {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True})
            assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), tokens), usage

        with ThreadPoolExecutor(work.streams) as pool:
            return timed(lambda: list(pool.map(complete, range(work.streams))))

    def prefill_and_decode_rates(self, work: Work) -> tuple[float, float]:
        """Tokens a second up to a stream's first token, and after it."""
        prompt = random.Random(0).choices(range(100, 40_000), k=work.prompt)
        body = {"prompt": prompt, "max_tokens": work.generated, "ignore_eos": True, "temperature": 0}
        start = time.perf_counter()
        arrivals = [time.perf_counter() for _ in self.server.stream(COMPLETIONS, body)]
        return work.prompt / (arrivals[0] - start), (work.generated - 1) / (arrivals[-1] - arrivals[0])

    def first_token(self, png: bytes, split: bool) -> tuple[float, int]:
        """Seconds, and the prompt's tokens."""
        image = {"url": "data:image/png;base64," + base64.b64encode(png).decode(), "detail": "high" if split else "low"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": QUESTION}]
        start = time.perf_counter()
        usage = self.post(CHAT, {"messages": [{"role": "user", "content": content}], "max_tokens": 1})
        return time.perf_counter() - start, usage["prompt_tokens"]

    def idle_cpu_share(self) -> float:
        time.sleep(0.2)
        before = self.server.cpu_seconds()
        time.sleep(1)
        return self.server.cpu_seconds() - before


@contextmanager
def serve_on_cpu(binary: Path, model: Path, threads: int, bits: int | None = None) -> Iterator[Engine]:
    quantize = f"--quantize {bits}" if bits else ""
    with serve(binary, model, f"--device cpu --threads {threads} --prefix-cache-size 0 {quantize}") as server:
        yield Engine(server)


@contextmanager
def serve_llama_cpp(binaries: Path, gguf: Path, threads: int, streams: int, context: int) -> Iterator[Engine]:
    """Like tailrace here, it keeps no prompts. Its other settings are its defaults."""
    port = free_port()
    flags = f"--port {port} --threads {threads} --parallel {streams} --ctx-size {context * streams}"
    command = [str(binaries / "llama-server"), "--model", str(gguf), "--no-cache-prompt", "--cache-ram", "0"]
    with running(command + flags.split(), port, {}, subprocess.DEVNULL) as server:
        yield Engine(server)


class Transformers:
    """SmolVLM on PyTorch. The time runs from the image's file to the first token, as tailrace's does."""

    def __init__(self, model: Path, threads: int, dtype: str) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        self.processor: Any = transformers.AutoProcessor.from_pretrained(model)  # type: ignore[no-untyped-call]
        self.model: Any = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)

    def first_token(self, png: bytes, split: bool) -> tuple[float, int]:
        """Seconds, and the prompt's tokens."""
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        start = time.perf_counter()
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [Image.open(io.BytesIO(png))]
        inputs = self.processor(text=text, images=images, do_image_splitting=split, return_tensors="pt")
        self.model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return time.perf_counter() - start, inputs["input_ids"].shape[1]
