"""Prints what transformers, in f32, makes of each question: reference.py MODEL"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

logging.disable_progress_bar()
# Its threads would spin while lm-eval has the other cores.
torch.set_num_threads(1)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).requires_grad_(False)


def encode(text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def score(prompt: str, answer: str) -> tuple[float, bool]:
    """The answer's log-likelihood, and whether greedy decoding would write it."""
    start, tokens = len(encode(prompt)), torch.tensor(encode(prompt + answer))
    logprobs = model(tokens[None]).logits[0, start - 1 : -1].log_softmax(-1)
    wanted = tokens[start:]
    return logprobs.gather(-1, wanted[:, None]).sum().item(), logprobs.argmax(-1).equal(wanted)


def write(prompt: str) -> str:
    tokens = encode(prompt)
    reply = model.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False)[0, len(tokens) :]
    return tokenizer.decode(reply, skip_special_tokens=True)


for line in Path(__file__).with_name("questions.jsonl").read_text(encoding="utf-8").splitlines():
    item = json.loads(line)
    chat = [{"role": "user", "content": item["question"]}]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    figures = {
        "chat": [score(prompt, choice) for choice in item["choices"]],
        "plain": [score(item["question"], choice) for choice in item["choices"]],
        "reply": write(prompt),
    }
    print(json.dumps(figures))
