"""tenure as a user gets it: in a new environment, away from the checkout. Needs a package index."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.realtime, pytest.mark.timeout(600)]

CHECKOUT = Path(__file__).parents[1]
FIND_PACKAGE = "import tenure; print(tenure.__path__[0])"


def wheel(python, folder):
    build = [python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT]
    subprocess.run(build, check=True)
    [built] = folder.glob("*.whl")
    return built


def git_url(_python, _folder):
    if not (shutil.which("git") and (CHECKOUT / ".git").exists()):
        pytest.skip("needs git, and a checkout that is a repository")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_command_works(tmp_path, monkeypatch, source):
    for name in [name for name in os.environ if name.startswith(("TENURE_", "PYTHON"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", source(python, tmp_path)], check=True)

    def tenure(*arguments):
        return subprocess.check_output([python.with_name("tenure"), *arguments], text=True).strip()

    monkeypatch.setenv("TENURE_STORE", "data")
    monkeypatch.setenv("TENURE_ORGANIZATION_KEY", tenure("keygen"))
    tenant = tenure("id", "https://login.example.com", "shop-17")
    Path("shop.sql").write_text("create table booking as select '12A' seat")
    tenure("import", "acme", tenant, "shop.sql")
    listed = tenure("sql", "acme", tenant, "select * from booking", "--json")

    assert json.loads(listed) == [{"seat": "12A"}]
    package = Path(subprocess.check_output([python, "-c", FIND_PACKAGE], text=True).strip())
    assert package.is_relative_to(tmp_path)
    assert (package / "py.typed").exists()
