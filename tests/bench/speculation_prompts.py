"""The fixed prompts of speculation.py."""

from dataclasses import dataclass, field

from server import Json

FILE = """\
class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, quantity):
        if quantity <= 0:
            raise ValueError("quantity must be positive")
        self.items[name] = self.items.get(name, 0) + quantity

    def remove(self, name, quantity):
        if self.items.get(name, 0) < quantity:
            raise KeyError(f"not enough {name} in stock")
        self.items[name] -= quantity

    def report(self):
        lines = [f"{name}: {count}" for name, count in sorted(self.items.items())]
        return ", ".join(lines)
"""

DOCUMENT = """\
Borrowing from the tool library

Members may borrow up to five tools at a time. Hand tools are lent for two weeks, and power tools for one week. A loan \
can be renewed once, by phone or at the desk, unless another member has reserved the tool.

Tools must come back clean and with all their parts. A late tool costs one dollar a day, up to the price of replacing \
it. If a tool breaks in normal use, tell the desk when you return it and you will not be charged. If it is lost, or \
damaged by being left outdoors, you pay half the price of a new one.

Ladders and saws are lent only to members who have taken the safety class, which meets on the first Saturday of each \
month. The library is closed on Mondays and on public holidays."""

STRING: Json = {"type": "string"}
BOOK: Json = {"title": STRING, "author_last_name": STRING, "year_of_first_publication": {"type": "integer"}}
BOOKS: Json = {
    "type": "array",
    "minItems": 3,
    "maxItems": 3,
    "items": {"type": "object", "properties": BOOK, "required": list(BOOK), "additionalProperties": False},
}


@dataclass(frozen=True)
class Prompt:
    text: str
    fields: Json = field(default_factory=dict)


EDIT = f"```python\n{FILE}```\n\nRename the method `report` to `summary`. Answer with the whole file."
PROMPTS = {
    "edit": Prompt(EDIT, {"max_tokens": 256}),
    # Without the remarks that a small model adds after the file.
    "copy": Prompt(EDIT, {"max_tokens": 256, "stop": "\n```"}),
    "document": Prompt(f"{DOCUMENT}\n\nWhat will I pay if a tool is late, breaks or is lost? Quote the rules."),
    "json": Prompt(
        "List three well-known novels as JSON.",
        {"response_format": {"type": "json_schema", "json_schema": {"name": "books", "schema": BOOKS}}},
    ),
    "prose": Prompt("Explain to a curious child why the seasons change."),
    "code": Prompt("Write a Python function that merges two sorted lists into one, with a docstring."),
}

SUBJECTS = ["the sea", "old bridges", "honey", "night trains", "volcanoes", "chess", "rain", "libraries"]
FORMS = ["Write a short essay about {}.", "Tell a story about {}.", "Describe {} to a visitor.", "Why do we love {}?"]
CROWD = [Prompt(form.format(subject)) for form in FORMS for subject in SUBJECTS]
