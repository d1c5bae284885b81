"""The Python package, installed as a user would, in a clean environment outside the checkout."""

import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from harness import ROOT

pytestmark = pytest.mark.timeout(600)

PROGRAM = """
import gpuadmit, sys
assert gpuadmit.__file__.startswith(sys.prefix)
with gpuadmit.acquire("20GiB") as grant:
    print(grant.bytes, gpuadmit.status()[0].uses[0].kind)
"""


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def takes_a_grant(host, folder, *requirements):
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements)
    return host.run(python, "-I", "-c", PROGRAM, cwd=folder).stdout == "21474836480 GRANTED\n"


def test_a_wheel_built_from_the_sdist_takes_a_grant_on_the_oldest_protobuf(h100, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT / "client/python")
    (wheel,) = tmp_path.glob("gpuadmit-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "gpuadmit/py.typed" in archive.namelist()
    assert takes_a_grant(h100, tmp_path, wheel, "protobuf==4.22.0; python_version < '3.12'")


def test_a_git_url_takes_a_grant(h100, tmp_path):
    # A repository of its own has the files as they are now, committed or not.
    repository = tmp_path / "repository"
    for folder in ("proto", "client/python"):
        shutil.copytree(ROOT / folder, repository / folder)
    shutil.copy(ROOT / ".gitignore", repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--message=Add the package"]):
        run(*git, *words, cwd=repository)
    assert takes_a_grant(h100, tmp_path, f"git+file://{repository}#subdirectory=client/python")
