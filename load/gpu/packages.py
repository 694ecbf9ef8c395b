"""`make wheels`: one archive of what a GPU machine with torch and transformers usually lacks.

With it the project stays under 64 MiB, for a machine that reaches no package index.
"""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from load.environment import ROOT

ARCHIVE = ROOT / ".wheels/packages.tar.xz"
PACKAGES = [
    *("nvidia-pytriton", "numpy", "tritonclient", "grpcio", "protobuf", "python-rapidjson"),
    *("llguidance", "pydantic", "pydantic-core", "annotated-types", "typing-inspection"),
    "typing-extensions",
    "ml-dtypes",  # the machine's own may be built for numpy 2 alone
]
# pip matches these exactly. Without the last it takes a pure-Python protobuf, which crashes if the
# machine has a newer one.
PLATFORMS = [*(f"manylinux_2_{glibc}" for glibc in (35, 31, 28, 17)), "manylinux2014"]
MAX_BYTES = 57 << 20  # which leaves room for the checkout


def pack(python_version: str, archive: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        install += ["--target", name, "--only-binary=:all:", "--python-version", python_version]
        install += [f"--platform={platform}_x86_64" for platform in PLATFORMS]
        constraints = f"--constraint={ROOT / 'requirements/constraints.txt'}"
        subprocess.check_call([*install, constraints, *PACKAGES])
        folder = Path(name)
        stubs = folder.glob("pytriton/tritonserver/python_backend_stubs/*")
        for unused in [
            *(x for x in stubs if x.name != python_version),
            *folder.glob("numpy/*/tests"),
        ]:
            shutil.rmtree(unused)
        archive.parent.mkdir(exist_ok=True)
        with tarfile.open(archive, "w:xz") as files:
            files.add(folder, ".")
    print(f"{archive} has {archive.stat().st_size / 2**20:.0f} MiB")
    if archive.stat().st_size > MAX_BYTES:
        sys.exit(f"That is over {MAX_BYTES >> 20} MiB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python_version", help="That machine's, such as 3.12.")
    pack(parser.parse_args().python_version, ARCHIVE)
