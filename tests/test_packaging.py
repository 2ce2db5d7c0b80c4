import tomllib

from support import ROOT


def test_a_wheel_lists_every_package():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    found = (path for folder in settings["package-dir"].values() for path in (ROOT / folder).rglob("__init__.py"))
    assert {".".join(["trimtab", *path.parent.relative_to(ROOT).parts]) for path in found} == set(settings["packages"])
