"""Runs the real Codex CLI and opencode a turn at a time, with nothing of the user's and no calls to their makers."""

import json
import os
import subprocess
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manual import ROOT, block

MODULES = ROOT / "target/clients/node/node_modules"
# Seconds after which an agent is taken to be stuck.
PATIENCE = 300


@dataclass
class Turn:
    """What the agent itself reports. Tokens are summed over the turn's requests."""

    replies: list[str] = field(default_factory=list)
    tool_outputs: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0


class Agent(ABC):
    def __init__(self, home: Path) -> None:
        self.project, self.started = home / "project", False
        self.project.mkdir()
        self.variables = {"HOME": str(home), "PATH": os.environ["PATH"]}

    @abstractmethod
    def say(self, text: str) -> Turn:
        """Starts a conversation, or adds a turn to it."""

    def events(self, *command: str | Path) -> list[dict[str, Any]]:
        """The exit status is not checked: both agents fail after an overflow, even one that they recover from."""
        done = subprocess.run(
            command,
            cwd=self.project,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        assert done.stdout, done.stderr
        self.started = True
        return [json.loads(line) for line in done.stdout.splitlines()]


class Codex(Agent):
    PROGRAM = MODULES / ".bin/codex"
    SETTINGS = (
        "check_for_update_on_startup=false",
        "analytics.enabled=false",
        "feedback.enabled=false",
        "features.plugins=false",
        "features.apps=false",
        # Its sandbox cannot start in most containers, and the script's only command is `cat`.
        "sandbox_mode=danger-full-access",
    )

    def __init__(self, home: Path, window: int, model: str = "local") -> None:
        super().__init__(home)
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(block("Codex").replace("32768", str(window)).replace("local", model))
        self.command = [str(self.PROGRAM), *(f"--config={setting}" for setting in self.SETTINGS)]
        self.thread = ""
        self.prompt_tokens = self.cached_tokens = 0

    def say(self, text: str) -> Turn:
        resume = ["resume", self.thread] if self.started else []
        turn = Turn()
        for event in self.events(*self.command, "exec", "--json", "--skip-git-repo-check", *resume, text):
            match event:
                case {"type": "thread.started", "thread_id": thread}:
                    self.thread = thread
                case {"type": "item.completed", "item": {"type": "agent_message", "text": reply}}:
                    turn.replies.append(reply)
                case {"type": "item.completed", "item": {"type": "command_execution", "aggregated_output": output}}:
                    turn.tool_outputs.append(output)
                case {"type": "turn.failed", "error": {"message": message}}:
                    turn.errors.append(message)
                case {"type": "turn.completed", "usage": {"input_tokens": prompt, "cached_input_tokens": cached}}:
                    # These are the whole conversation's.
                    turn.prompt_tokens, turn.cached_tokens = prompt - self.prompt_tokens, cached - self.cached_tokens
                    self.prompt_tokens, self.cached_tokens = prompt, cached
        return turn

    def compact(self) -> str:
        """Does what `/compact` does, which `codex exec` lacks, and returns that turn's status."""
        calls = {
            "initialize": {"clientInfo": {"name": "tests", "version": "1"}},
            "thread/resume": {"threadId": self.thread},
            "thread/compact/start": {"threadId": self.thread},
        }
        command, pipe = [*self.command, "app-server"], subprocess.PIPE
        with subprocess.Popen(command, cwd=self.project, env=self.variables, stdin=pipe, stdout=pipe) as codex:
            assert codex.stdin and codex.stdout
            watchdog = threading.Timer(PATIENCE, codex.terminate)
            watchdog.daemon = True
            watchdog.start()
            messages = map(json.loads, codex.stdout)
            for method, params in calls.items():
                codex.stdin.write(json.dumps({"id": method, "method": method, "params": params}).encode() + b"\n")
                codex.stdin.flush()
                answer = next(message for message in messages if message.get("id") == method)
                assert "result" in answer, answer
            end = next(message for message in messages if message.get("method") == "turn/completed")
            codex.communicate()
            watchdog.cancel()
        return str(end["params"]["turn"]["status"])


class Opencode(Agent):
    OFF = ("AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH", "SHARE")

    def __init__(self, home: Path, window: int) -> None:
        super().__init__(home)
        (self.project / "opencode.json").write_text(block("opencode").replace("32768", str(window)))
        self.variables |= {f"OPENCODE_DISABLE_{name}": "1" for name in self.OFF}
        # It would otherwise install its plugin library at every start.
        self.variables["npm_config_offline"] = "true"

    def say(self, text: str) -> Turn:
        # Install scripts are not run, so nothing has linked this platform's program into .bin.
        program = min(MODULES.glob("opencode-*-*/bin/opencode"))
        resume = ["--continue"] if self.started else []
        turn = Turn()
        for event in self.events(program, "run", "--pure", "--format=json", *resume, text):
            match event:
                case {"type": "text", "part": {"text": reply}}:
                    turn.replies.append(reply)
                case {"type": "tool_use", "part": {"state": {"output": output}}}:
                    turn.tool_outputs.append(output)
                case {"type": "error", "error": error}:
                    turn.errors.append(json.dumps(error))
                case {"type": "step_finish", "part": {"tokens": {"input": fresh, "cache": {"read": cached}}}}:
                    turn.prompt_tokens += fresh + cached
                    turn.cached_tokens += cached
        return turn
