"""OpenAI's and Anthropic's APIs, a module or a package each: translations onto the async client."""
