"""lm-eval gets from the server what transformers computes in f32."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from manual import block

TASKS = Path(__file__).resolve().with_name("evals")
MODEL = os.environ["EVAL_MODEL"]
TOLERANCE = 0.001
# The manual's three commands, in its order.
PLAIN, CHAT, WRITTEN = block("lm-eval").replace("\\\n", "").strip().split("\n\n")


def evaluate(command: str, task: str) -> list[list[Any]]:
    """For each question, the result of each of its requests."""
    with tempfile.TemporaryDirectory() as home:
        variables = {"HOME": home, "PATH": str(Path(sys.executable).parent), "MODEL": MODEL, "TASKS": task}
        variables |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command += ' --include_path . --log_samples --output_path "$HOME/results"'
        done = subprocess.run(command, shell=True, cwd=TASKS, env=variables, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode()
        [log] = Path(home).glob("results/*/samples_*.jsonl")
        samples = [json.loads(line) for line in log.read_bytes().splitlines()]
    return [sample["filtered_resps"] for sample in sorted(samples, key=lambda sample: sample["doc_id"])]


class LmEval(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        # Together, since each spends most of its time starting, on one core.
        with ThreadPoolExecutor() as pool:
            cls.plain, cls.chat = pool.submit(evaluate, PLAIN, "scored"), pool.submit(evaluate, CHAT, "scored")
            cls.written = pool.submit(evaluate, WRITTEN, "written")
            lines = subprocess.check_output([os.environ["TAILRACE_TEST_PYTHON"], TASKS / "reference.py", MODEL])
        cls.reference = [json.loads(line) for line in lines.splitlines()]

    def assert_scores(self, results: list[list[Any]], kind: str) -> None:
        ours = [result for question in results for result in question]
        theirs = [result for question in self.reference for result in question[kind]]
        gaps = [abs(float(got) - wanted) for (got, _), (wanted, _) in zip(ours, theirs, strict=True)]
        print(f"the largest gap in {len(gaps)} log-likelihoods is {max(gaps):.6f}", end=" ", file=sys.stderr)
        self.assertLess(max(gaps), TOLERANCE, gaps)
        self.assertEqual([greedy for _, greedy in ours], [str(greedy) for _, greedy in theirs])

    def test_scores_with_the_chat_template(self) -> None:
        self.assert_scores(self.chat.result(), "chat")

    def test_scores_with_the_servers_tokenizer(self) -> None:
        self.assert_scores(self.plain.result(), "plain")

    def test_replies(self) -> None:
        self.assertEqual(self.written.result(), [[question["reply"]] for question in self.reference])
