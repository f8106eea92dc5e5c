"""The server, and the tasks that every client is set: easy enough that rounding cannot change the answers."""

import os

from pydantic import BaseModel, Field

URL = os.environ["TAILRACE_URL"]
KEY = os.environ["TAILRACE_API_KEY"]
MODEL = "local"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 80

TOOL = "get_weather"
PURPOSE = "Get the current weather in a city"
QUESTION = "What is the weather in Paris?"
# The model cannot guess this figure, so finding it in the answer shows that the result arrived.
DEGREES = "37"
REPORT = f'{{"temperature_c": {DEGREES}, "sky": "sunny"}}'

# JSON mode has no schema, so the prompt must spell the keys.
BIOGRAPHY = 'Ada is 36 years old. Describe her as JSON, with the lower-case keys "name" and "age".'


class Place(BaseModel):
    city: str


class Person(BaseModel):
    """A person's name and age."""

    name: str
    age: int = Field(ge=0, le=150)


PARAMETERS: dict[str, object] = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PARIS = Place(city="Paris")
ADA = Person(name="Ada", age=36)
