"""OpenAI's and Anthropic's APIs, a module each: thin translations onto the async gRPC client."""
