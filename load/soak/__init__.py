"""`make soak`: a long mixed load on a small pool. Each answer must be the one it is alone."""
