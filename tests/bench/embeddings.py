"""Embedding and reranking texts of mixed length, against sentence-transformers in the same run.

python tests/bench/embeddings.py [--device gpu] [--flags="--dtype f32"] [--beside CHAT_MODEL]
"""

import argparse
import base64
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from server import RELEASE_BINARY, Server, serve

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# How many texts each model gets on a CPU. A GPU gets more.
TEXTS = {MINILM: 192, "sentence-transformers/all-mpnet-base-v2": 32, RERANKER: 96}
MORE_ON_GPU = 10
QUERY = "May I sell copies of the work?"

Run = Callable[[list[str]], Any]


def mixed_texts(count: int) -> list[str]:
    """Passages of the licence, with lengths spread evenly on a logarithmic scale from 5 to 200 words."""
    words = (Path(__file__).parents[2] / "LICENSE").read_text().split()
    choose = random.Random(0)
    lengths = [round(5 * 40 ** choose.random()) for _ in range(count)]
    starts = [choose.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths)]


def embed(server: Server, texts: list[str]) -> Any:
    reply = server.post("/v1/embeddings", {"input": texts, "encoding_format": "base64", "truncate": True})
    return numpy.stack([numpy.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in reply["data"]])


def rerank(server: Server, texts: list[str]) -> Any:
    reply = server.post("/v1/rerank", {"query": QUERY, "documents": texts, "raw_scores": True, "truncate": True})
    return numpy.array([item["relevance_score"] for item in sorted(reply["results"], key=lambda item: item["index"])])


def peers(model: str, device: str) -> list[Run]:
    """With its default batch size and one that may suit the device better. On a GPU it runs in f16, as we do."""
    on_gpu = device == "gpu"
    options: dict[str, Any] = {"model_kwargs": {"dtype": torch.float16}} if on_gpu else {"device": "cpu"}
    peer = CrossEncoder(model, **options) if model == RERANKER else SentenceTransformer(model, **options)

    def with_batches_of(size: int) -> Run:
        if model == RERANKER:
            return lambda texts: peer.predict([(QUERY, text) for text in texts], batch_size=size)
        return lambda texts: peer.encode(texts, batch_size=size)

    return [with_batches_of(32), with_batches_of(256 if on_gpu else 8)]


def best_seconds(runs: list[Run], requests: list[list[str]], rounds: int) -> list[float]:
    """The runs take turns, so that a slow moment of the machine falls on them all."""

    def seconds(run: Run) -> float:
        start = time.perf_counter()
        for texts in requests:
            run(texts)
        return time.perf_counter() - start

    return [min(times) for times in zip(*([seconds(run) for run in runs] for _ in range(rounds)))]


def compare(server: Server, model: str, arguments: argparse.Namespace) -> None:
    texts = mixed_texts(TEXTS[model] * (MORE_ON_GPU if arguments.device == "gpu" else 1))
    runs: list[Run] = [lambda texts: (rerank if model == RERANKER else embed)(server, texts)]
    runs += peers(model, arguments.device)
    error = numpy.abs(runs[0](texts[:16]) - runs[1](texts[:16])).max()
    cases = {"one request": [texts], "a text a request": [[text] for text in texts[: len(texts) // 4]]}
    for case, requests in cases.items():
        count = sum(map(len, requests))
        contenders = runs if len(requests) == 1 else runs[:2]
        ours, usual, *others = (count / time for time in best_seconds(contenders, requests, arguments.rounds))
        best = max([usual, *others])
        rates = f"{ours:.1f} | {usual:.1f} | {best:.1f} | {ours / usual:.2f}× | {ours / best:.2f}×"
        print(f"| {model.split('/')[1]} | {case} | {rates} | {error:.5f} |", flush=True)


def chat_beside(server: Server) -> None:
    """A stream's token gaps, alone and while one large request is embedded."""

    def gaps() -> str:
        times = sorted(later - earlier for earlier, later in pairwise(server.token_times([1, 2, 3], 48)))
        return f"mean {1000 * sum(times) / len(times):.0f} ms, longest {1000 * times[-1]:.0f} ms"

    embed(server, [QUERY])
    print(f"token gaps alone: {gaps()}")
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(embed, server, mixed_texts(768))
        time.sleep(0.5)
        print(f"token gaps beside 768 texts: {gaps()}")
        start = time.perf_counter()
        embed(server, [QUERY])
        print(f"a query beside them: {1000 * (time.perf_counter() - start):.0f} ms")
        if job.done():
            print("the large request ended first, so those figures are too good")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--models", nargs="*", choices=list(TEXTS), default=list(TEXTS))
    parser.add_argument("--flags", default="", help="more flags for the server")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--beside", metavar="CHAT_MODEL", help="also time this model's tokens beside a large request")
    arguments = parser.parse_args()
    flags = f"--device {arguments.device} {arguments.flags}"
    print("| model | sent as | texts/s | peer | peer, tuned | ratio | to tuned | largest error |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for model in arguments.models:
        with serve(arguments.binary, model, flags) as server:
            compare(server, model, arguments)
    if arguments.beside:
        with serve(arguments.binary, arguments.beside, f"{flags} --add-model {MINILM}") as server:
            chat_beside(server)


if __name__ == "__main__":
    main()
