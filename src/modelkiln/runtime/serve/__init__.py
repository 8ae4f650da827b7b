"""OpenAI's API over one delivered folder."""
