"""What the programs share. For each run, they print their answers to `QUESTIONS` as JSON."""

import sys

ROOT = "http://127.0.0.1:8000"
BASE_URL = f"{ROOT}/v1"
QUESTIONS = "What is the weather in Paris?", "What is the weather in Rome?"
# The arguments are pairs such as chat:whole and responses:stream.
RUNS = [(run.partition(":")[0], run.endswith(":stream")) for run in sys.argv[1:]]


def weather(city: str) -> str:
    """Gives the weather in a city."""
    return f"Sunny in {city}"
