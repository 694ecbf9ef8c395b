"""The OpenAI-compatible front end: a thin translation onto the async gRPC client."""
