"""Files are replaced whole or not at all, under real kills and real concurrent processes."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import UNIT, mlp

from trimtab.codegen import InputError
from trimtab.pipeline import Build, compile_model
from trimtab.runtime.atomic_write import STAGING, exclusive, settle, write_whole

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="forks"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]

OLD = {"m.h": b"old header", "m.c": b"old source", "same": b"same", "gone/deep/file": b"old package"}
NEW = {"m.h": b"new header", "m.c": b"new source", "same": b"same", "added/file": b"new package"}
USERS = {"notes.txt": b"mine", ".git/HEAD": b"ref"}
FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink")


def replace(folder, files, removed=()):
    with exclusive(folder) as writer:
        writer.replace(files, removed)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def visible(folder):
    return {name: content for name, content in contents(folder).items() if not name.startswith(".trimtab")}


def started(work):
    if process := os.fork():
        return process
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def killed_at(operation, work):
    """Whether the work, in a process of its own, got as far as that file operation."""
    counter = itertools.count()

    def kill(event, _):
        if event in FILE_EVENTS and next(counter) == operation:
            os.kill(os.getpid(), signal.SIGKILL)

    code = os.waitstatus_to_exitcode(os.waitpid(started(lambda: (sys.addaudithook(kill), work())), 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(params=["links", "no links"])
def links(request, monkeypatch):
    def refuse(*_):
        raise PermissionError("as on FAT")

    if request.param == "no links":
        monkeypatch.setattr(Path, "symlink_to", refuse)
    return request.param == "links"


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("old", [OLD, {}], ids=["again", "first"])
def test_a_kill_at_any_file_operation_leaves_the_old_files_or_the_new(tmp_path, old, links, stride):
    outcomes = set()
    for operation in itertools.count(0, stride):
        folder = tmp_path / str(operation)
        replace(folder, old | USERS)
        place = folder.stat().st_ino
        if not killed_at(operation, lambda folder=folder: replace(folder, NEW, set(old) - set(NEW))):
            break
        left = visible(folder)
        assert USERS.items() <= left.items()
        assert any(left == whole if links else left.items() <= whole.items() for whole in (old | USERS, NEW | USERS))
        settle(folder)
        assert visible(folder) in (old | USERS, NEW | USERS)
        outcomes.add(visible(folder) == NEW | USERS)
        replace(folder, NEW, set(visible(folder)) - set(NEW | USERS))
        assert contents(folder) == NEW | USERS
        assert {path.name for path in folder.iterdir()} == {name.split("/")[0] for name in NEW | USERS}
        assert not any(path.is_symlink() for path in folder.rglob("*")) and folder.stat().st_ino == place
    assert outcomes == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("first", [True, False])
def test_a_killed_build_is_one_build_and_can_be_written_again(tmp_path, links, first):
    old, new = (compile_model(mlp([2, 1], seed=seed), ranges=UNIT, target="generic") for seed in (0, 1))
    new.save(tmp_path / "whole")
    for operation in itertools.count():
        folder = tmp_path / str(operation)
        if not first:
            old.save(folder)
        if not killed_at(operation, lambda folder=folder: new.save(folder)):
            break
        if not first:
            assert Build.load(shutil.copytree(folder, tmp_path / f"copy {operation}", symlinks=True)).sources in (
                old.sources,
                new.sources,
            )
        new.save(folder)
        assert contents(folder) == contents(tmp_path / "whole")


def test_a_file_that_a_user_saves_after_a_kill_is_kept(tmp_path, links):
    for operation in itertools.count(0, 11):
        replace(folder := tmp_path / str(operation), OLD)
        if not killed_at(operation, lambda folder=folder: replace(folder, NEW)):
            break
        (folder / "m.c").unlink(missing_ok=True)
        (folder / "m.c").write_bytes(b"edited")
        settle(folder)
        assert (folder / "m.c").read_bytes() == b"edited"


def test_one_file_survives_a_kill_and_the_retry_clears_up(tmp_path):
    for operation in itertools.count():
        write_whole(tmp_path / "file", b"old")
        assert contents(tmp_path) == {"file": b"old"}
        if not killed_at(operation, lambda: write_whole(tmp_path / "file", b"new")):
            break
        assert (tmp_path / "file").read_bytes() in (b"old", b"new")


def test_writers_take_turns(tmp_path, links):
    def count():
        for _ in range(25):
            with exclusive(tmp_path) as writer:
                (number,) = set(visible(tmp_path).values())
                writer.replace(dict.fromkeys(NEW, b"%d" % (int(number) + 1)))

    replace(tmp_path, dict.fromkeys(NEW, b"0"))
    assert [os.waitpid(process, 0)[1] for process in [started(count) for _ in range(4)]] == [0] * 4
    assert contents(tmp_path) == dict.fromkeys(NEW, b"100")


def test_a_failure_changes_nothing(tmp_path, links):
    replace(tmp_path, OLD)
    (tmp_path / "added").write_bytes(b"a file where a folder must go")
    with pytest.raises(InputError, match="Cannot write"):
        replace(tmp_path, NEW)
    assert contents(tmp_path) == OLD | {"added": b"a file where a folder must go"}


def test_a_damaged_plan_touches_nothing(tmp_path):
    (tmp_path / STAGING).mkdir()
    (tmp_path / STAGING / "plan").write_text('{"written": ["../outside"], "removed": []}')
    with pytest.raises(InputError, match="is damaged"):
        replace(tmp_path, NEW)
