import os
import threading
from pathlib import Path

import pytest

from asyncrl.compute import step_cache
from asyncrl.compute.step_cache import StepCache


@pytest.fixture
def cache():
    (cache := StepCache()).create()
    return cache


def add(cache, key, content=b"code"):
    Path(f"{key}.so").write_bytes(content)
    with cache.writing():
        cache.add(key, Path(f"{key}.so"))
    return cache.find(key)


def test_it_is_the_users_alone(cache):
    assert cache.folder.stat().st_mode & 0o077 == 0
    add(cache, "a")
    cache.folder.chmod(0o777)
    assert cache.find("a") is None
    with pytest.raises(PermissionError, match="other users"):
        cache.create()


def test_a_damaged_library_is_never_found(cache):
    library = add(cache, "a")
    assert (library.read_bytes(), cache.find("b")) == (b"code", None)
    library.write_bytes(b"co")
    assert (cache.find("a"), library.exists()) == (None, False)


def test_those_used_least_recently_make_room(cache, monkeypatch):
    monkeypatch.setattr(step_cache, "_MOST_BYTES", 12)
    for age, key in enumerate("abc"):
        os.utime(add(cache, key), (age, age))
    cache.find("a")
    add(cache, "d")
    assert [key for key in "abcd" if cache.find(key)] == ["a", "c", "d"]


def test_writers_take_turns_and_clear_up_after_one_that_was_killed(cache):
    (cache.folder / "part").write_bytes(b"half of some longer code")
    second = threading.Thread(target=add, args=(StepCache(), "a"))
    with cache.writing():
        second.start()
        second.join(0.1)
        assert cache.find("a") is None
    second.join()
    assert (cache.find("a").read_bytes(), (cache.folder / "part").exists()) == (b"code", False)
