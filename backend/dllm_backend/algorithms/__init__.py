"""Decoding rules, one a file. They see tensors of canvases, and nothing of pages or queues."""
