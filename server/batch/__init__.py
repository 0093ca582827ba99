"""`tokenloom batch`: files in OpenAI's batch format, run with no server."""
