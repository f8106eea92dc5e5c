"""Coding agents hold a conversation with the scripted model, on a server whose memory is shorter than its context."""

import json
import tempfile
import unittest
import urllib.request
from pathlib import Path

from coding_agents import Agent, Codex, Opencode, Turn
from manual import URL
from scripted_model import ANSWER, ANSWER_AFTER_SUMMARY, CONTEXT, LONG_TASK, SECRET, TASK

NOTE = f"{SECRET}\n" + "The mill wheel turns, and the water runs on to the sea.\n" * 200


def get(route: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(URL + route) as response:
        return response.read().decode()


def refusals() -> int:
    counters = [line for line in get("/metrics").splitlines() if line.startswith("tailrace_http_responses_total{")]
    return sum(int(line.split()[-1]) for line in counters if 'status="400"' in line)


REACHABLE = json.loads(get("/v1/models"))["data"][0]["max_model_len"]


class Conversations(unittest.TestCase):
    def home(self) -> Path:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        return Path(folder.name)

    def round_trip(self, agent: Agent) -> Turn:
        turn = agent.say(TASK)
        self.assertEqual((turn.errors, turn.replies), ([], [ANSWER]))
        [output] = turn.tool_outputs
        self.assertIn(SECRET, output)
        return turn

    def two_turns(self, agent: Agent) -> None:
        (agent.project / "note.txt").write_text(SECRET)
        self.round_trip(agent)
        second = self.round_trip(agent)
        # New to its two requests are a question, a call and its result, out of some 8,000 tokens each.
        self.assertGreater(second.cached_tokens, 0.97 * second.prompt_tokens)

    def long_task(self, agent: Agent) -> tuple[Turn, int]:
        """The turn, and how many of its requests the server refused."""
        self.assertLess(REACHABLE, CONTEXT // 4, "memory should bind first")
        (agent.project / "note.txt").write_text(NOTE)
        before = refusals()
        return agent.say(LONG_TASK), refusals() - before

    def compacts_in_time(self, agent: Agent) -> None:
        turn, refused = self.long_task(agent)
        self.assertEqual((turn.errors, refused, turn.replies[-1:]), ([], 0, [ANSWER_AFTER_SUMMARY]))

    def test_codex_calls_a_tool_and_hits_the_cache(self) -> None:
        self.two_turns(Codex(self.home(), REACHABLE))

    def test_codex_does_so_with_the_custom_tools_of_its_own_models(self) -> None:
        self.two_turns(Codex(self.home(), REACHABLE, model="gpt-6.3-astra"))

    def test_codex_compacts_at_the_length_that_the_server_lists(self) -> None:
        self.compacts_in_time(Codex(self.home(), REACHABLE))

    def test_codex_knows_a_refusal_and_goes_on_once_told_to_compact(self) -> None:
        codex = Codex(self.home(), CONTEXT)
        turn, refused = self.long_task(codex)
        self.assertEqual((len(turn.errors), refused), (1, 1))
        self.assertIn("ran out of room", turn.errors[0])
        self.assertEqual(codex.compact(), "completed")
        turn = codex.say(TASK)
        self.assertEqual((turn.errors, turn.replies), ([], [ANSWER_AFTER_SUMMARY]))

    def test_opencode_calls_a_tool_and_hits_the_cache(self) -> None:
        self.two_turns(Opencode(self.home(), REACHABLE))

    def test_opencode_compacts_at_the_length_that_the_server_lists(self) -> None:
        self.compacts_in_time(Opencode(self.home(), REACHABLE))

    def test_opencode_compacts_when_memory_runs_out(self) -> None:
        turn, refused = self.long_task(Opencode(self.home(), CONTEXT))
        self.assertEqual((len(turn.errors), refused, turn.replies[-1:]), (1, 1, [ANSWER_AFTER_SUMMARY]))
        self.assertIn("ContextOverflowError", turn.errors[0])
