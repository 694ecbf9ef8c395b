"""Tools, what the model may do with them, and one file for each syntax of calls."""
