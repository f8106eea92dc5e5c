"""Retrieval with LangChain, whose embedder and chat model are on one server."""

import unittest

from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import SecretStr
from scenario import EMBEDDER, KEY, MODEL, URL

NOTES = [
    "The canteen serves soup on Fridays.",
    "The code for the bicycle shed is 8214.",
    "The printer on the second floor is called Gutenberg.",
]
QUESTION = "What is the code for the bike shed?"
PROMPT = ChatPromptTemplate.from_template("Context: {note}\n\nQuestion: {question}")


class Retrieval(unittest.TestCase):
    def check(self, embeddings: Embeddings, model: BaseChatModel) -> None:
        retriever = InMemoryVectorStore.from_texts(NOTES, embeddings).as_retriever(search_kwargs={"k": 1})
        # This shares no noun with its note.
        self.assertEqual(
            retriever.invoke("Which number opens the place where I keep my bike?")[0].page_content, NOTES[1]
        )
        inputs = {"note": retriever | (lambda found: found[0].page_content), "question": RunnablePassthrough()}
        self.assertIn("8214", (inputs | PROMPT | model | StrOutputParser()).invoke(QUESTION))

    def test_with_openais_api(self) -> None:
        server = {"base_url": f"{URL}/v1", "api_key": SecretStr(KEY), "max_retries": 0}
        embeddings = OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False, **server)
        self.check(embeddings, ChatOpenAI(model=MODEL, max_completion_tokens=24, **server))

    def test_with_ollamas_api(self) -> None:
        server = {"base_url": URL, "client_kwargs": {"headers": {"authorization": f"Bearer {KEY}"}}}
        embeddings = OllamaEmbeddings(model=EMBEDDER, validate_model_on_init=True, **server)
        self.check(embeddings, ChatOllama(model=MODEL, num_predict=24, **server))
