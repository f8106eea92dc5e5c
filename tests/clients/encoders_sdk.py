"""OpenAI's and Cohere's clients, against an embedding model and a reranker."""

import json
import os
import unittest
from pathlib import Path

import cohere
import openai

URL = os.environ["TAILRACE_URL"]
KEY = os.environ["TAILRACE_API_KEY"]
REAL = Path(__file__).parents[1] / "fixtures/real"
EMBEDDED = json.loads((REAL / "all-MiniLM-L6-v2/reference.json").read_text(encoding="utf-8"))
RANKED = json.loads((REAL / "ms-marco-MiniLM-L6-v2/reference.json").read_text(encoding="utf-8"))


class OpenAI(unittest.TestCase):
    def create(self, **fields):
        with openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0) as client:
            return client.embeddings.create(model="text-embedding-3-small", input=EMBEDDED["texts"], **fields)

    def test_embeddings_match_sentence_transformers(self):
        # With no format named, the client asks for base64 and decodes it.
        for fields in ({}, {"encoding_format": "float"}):
            reply = self.create(extra_body={"truncate": True}, **fields)
            for item, expected in zip(reply.data, EMBEDDED["embeddings"], strict=True):
                # The server's weights are in 8 bits.
                self.assertLess(max(abs(a - b) for a, b in zip(item.embedding, expected, strict=True)), 0.01)

    def test_a_long_text_is_refused(self):
        with self.assertRaises(openai.BadRequestError) as caught:
            self.create()
        self.assertEqual((caught.exception.code, caught.exception.param), ("context_length_exceeded", "input[5]"))


class Cohere(unittest.TestCase):
    def test_both_versions_rank_as_sentence_transformers_does(self):
        documents = RANKED["documents"][:3]
        expected = sorted(range(3), key=lambda index: -RANKED["logits"][0][index])[:2]
        for client in (cohere.Client, cohere.ClientV2):
            reply = client(api_key=KEY, base_url=URL).rerank(
                model="rerank-v3.5", query=RANKED["queries"][0], documents=documents, top_n=2
            )
            self.assertEqual([result.index for result in reply.results], expected)
            self.assertTrue(all(0 < result.relevance_score < 1 for result in reply.results))
            self.assertGreater(reply.meta.tokens.input_tokens, 0)
