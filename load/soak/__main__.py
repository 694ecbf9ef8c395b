import argparse
import sys

from load import soak as package
from load.soak.run import soak

parser = argparse.ArgumentParser(description=package.__doc__)
parser.add_argument("--minutes", type=float, default=20, help="At least this long (20).")
parser.add_argument("--requests", type=int, default=200_000, help="At least this many (200000).")
parser.add_argument("--reloads", type=int, default=20, help="Then this many, under load (20).")
args = parser.parse_args()
if failed := soak(60 * args.minutes, args.requests, reloads=args.reloads):
    sys.exit(f"It does not hold that {'; that '.join(failed)}.")
