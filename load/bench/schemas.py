"""Counts the schemas of JSONSchemaBench that are refused, among some drawn from each collection."""

import argparse
import json
import random
from pathlib import Path

from dllm_backend import LLM
from dllm_client import InvalidRequest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="That repository's folder `data`.")
    parser.add_argument("--each", type=int, default=100, help="How many from each collection.")
    args = parser.parse_args()
    files = [
        file
        for collection in sorted(args.data.glob("*/"))
        for file in random.Random(0).sample(sorted(collection.glob("*.json")), args.each)
    ]
    refused = 0
    with LLM() as llm:
        for file in files:
            try:
                list(llm.stream("x", json_schema=json.loads(file.read_bytes()), max_tokens=1))
            except InvalidRequest as error:
                refused += 1
                print(f"{file.relative_to(args.data)}: {error}")
    print(f"{refused} of {len(files)} were refused")


if __name__ == "__main__":
    main()
