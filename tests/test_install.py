"""What pip builds from the project serves from outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.server.process import SMALL_FLAGS, serving
from tokenloom.engine.kernels.cpu import build

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_install_serves(form, piece_model, tmp_path):
    source, environment = tmp_path / "source", tmp_path / "venv"
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*.gguf")
    shutil.copytree(ROOT, source, ignore=ignored)
    pip = sys.executable, "-m", "pip"
    if form == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        if not shutil.which("git"):
            pytest.skip("needs git")
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for arguments in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "source"]:
            run(*git, *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"

    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    run(*pip, "--python", python, "install", "--no-deps", requirement)
    shutil.rmtree(source)
    # It borrows our dependencies. Our editable install hangs on a .pth file, which is not followed.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(python, "-c", "import tokenloom.server as s; print(s.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))
    shipped = {file.name for file in (packages / "tokenloom/tpu_configs").glob("*.toml")}
    assert shipped == {file.name for file in (ROOT / "tpu_configs").glob("*.toml")} != set()

    with serving(
        piece_model, tmp_path, *SMALL_FLAGS, command=[environment / "bin/tokenloom"]
    ) as server:
        reply = server.client.completions.create(
            model="m", prompt="a", extra_body={"ignore_eos": True}
        )
        assert reply.usage.completion_tokens == 16
        log = server.log.read_text()
    assert "FAILED" not in log
    assert ("CPU kernels: " in log) == (" x cpu" in log and build.find_compiler() is not None)
