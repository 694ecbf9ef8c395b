"""Decoding algorithms, one per file. They see tensors of canvases, and no pages or queues."""
