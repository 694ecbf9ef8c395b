"""`make load`: Locust against a server of its own. Other arguments go to Locust."""

import argparse
import subprocess
import sys
from pathlib import Path

from load.server import serve


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--web", action="store_true", help="Use Locust's web page.")
    parser.add_argument("--model", help="Hub id or folder (the bundled model).")
    args, rest = parser.parse_known_args()
    mode = (
        ["--web-host=127.0.0.1"] if args.web else ["--headless", "--only-summary", "--run-time=30s"]
    )
    with serve(*(["--model", args.model] if args.model else [])) as server:
        locust = [
            sys.executable,
            "-m",
            "locust",
            "-f",
            str(Path(__file__).with_name("locustfile.py")),
        ]
        targets = ["--host", server.http, "--grpc-url", server.grpc]
        return subprocess.call([*locust, *targets, "--users=30", "--spawn-rate=30", *mode, *rest])


if __name__ == "__main__":
    sys.exit(main())
