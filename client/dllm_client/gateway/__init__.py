"""OpenAI's and Anthropic's APIs, one module each: thin translations onto the async client."""
