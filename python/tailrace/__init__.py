"""Holds the tailrace binary. There is no Python API: use any OpenAI client."""
