"""The command line, and finding and running tritonserver."""
