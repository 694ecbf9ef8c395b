"""A throwaway environment: a checkout and an archive, in front of the packages at hand."""

import site
import sysconfig
import tarfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
# transformers imports these if it finds them, and a build for numpy 2 fails beside our numpy 1.
HIDDEN = ["scipy", "sklearn", "pandas"]
COMMAND = "import sys\nfrom dllm_backend.launch.cli import main\nsys.exit(main())\n"


def make_environment(folder: Path, root: Path, archive: Path | None = None) -> Path:
    """Returns its interpreter. tritonserver ignores PYTHONPATH, so that would not do."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    if archive:
        with tarfile.open(archive) as files:
            files.extractall(packages, filter="data")
    paths = [root / "backend", root / "client", *site.getsitepackages()]
    lines = [*map(str, paths), f"import sys; sys.modules.update(dict.fromkeys({HIDDEN}))"]
    (packages / "dllm.pth").write_text("\n".join(lines), "utf-8")

    # What installing the project would add, had the machine the means to build it.
    version = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    (metadata := packages / f"dllm_triton-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: dllm-triton\nVersion: {version}\n", "utf-8")
    (command := folder / "bin/dllm-triton").write_text(f"#!{python}\n{COMMAND}", "utf-8")
    command.chmod(0o755)
    return python
