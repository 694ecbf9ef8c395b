"""Benchmarks, the soak and the Locust file. Everything here stays on loopback."""
