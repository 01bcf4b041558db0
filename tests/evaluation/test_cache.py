import functools
import importlib
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest.mock import Mock

import numba
import pandas as pd
import pytest

import latentgym as lg
from latentgym.estimators.registry import Plugin
from latentgym.evaluation.cache import compute_cache_key, load_or_compute

ROWS = [{"error": "", "score": 1.5}]
PLUGIN_SOURCE = """
import threading

import latentgym as lg
from cached_helper import get_offset

LOCK = threading.Lock()
SCALE = 10


class Scaled(lg.Estimator):
    factor = 1

    def fit(self, data):
        print("fitted")
        with LOCK:
            self.value_ = self.factor * SCALE + sum(get_offset() for name in "a" if name in {"a", "b", "c"}) + 100
        return self

    def online(self):
        raise NotImplementedError


def measure_value(trial):
    return lambda estimator: {"value": estimator.value_}


def run_sweep(cache, jobs=None):
    lg.register_estimator("scaled", Scaled)
    return lg.sweep("random", "scaled", 50, 2, measure_value, cache=cache, jobs=jobs)["value"].tolist()
"""


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    (tmp_path / "cached_helper.py").write_text("def get_offset():\n    return 1\n")
    (tmp_path / "cached_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    unload_plugin()


def unload_plugin():
    for name in ("cached_plugin", "cached_helper"):
        sys.modules.pop(name, None)


def import_plugin():
    unload_plugin()
    return importlib.import_module("cached_plugin")


def edit_file(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file_name", "old", "new", "expected"),
    [
        ("cached_plugin.py", "+ 100", "+ 200", 211),
        ("cached_plugin.py", "SCALE = 10", "SCALE = 20", 121),
        ("cached_plugin.py", "factor = 1", "factor = 3", 131),
        ("cached_plugin.py", "estimator.value_", "-estimator.value_", -111),
        ("cached_helper.py", "return 1", "return 5", 115),
    ],
)
def test_an_edited_plugin_or_measure_is_recomputed(plugin_directory, file_name, old, new, expected):
    cache = plugin_directory / "cache"
    plugin = import_plugin()
    assert plugin.run_sweep(cache) == [111, 111]
    edit_file(plugin_directory / file_name, old, new)
    # The old code is still loaded; its results must not be stored under the key of the new code.
    assert plugin.run_sweep(cache) == [111, 111]
    assert import_plugin().run_sweep(cache) == [expected, expected]


@pytest.mark.parametrize("jobs", [None, 2])
def test_an_unchanged_plugin_is_not_refitted(plugin_directory, capsys, jobs):
    plugin = import_plugin()
    plugin.run_sweep(plugin_directory / "cache", jobs)
    capsys.readouterr()
    assert plugin.run_sweep(plugin_directory / "cache") == [111, 111]
    assert "fitted" not in capsys.readouterr().out


def test_a_script_resumes_in_a_new_process_until_its_plugin_changes(plugin_directory):
    script = plugin_directory / "script.py"
    script.write_text(PLUGIN_SOURCE + "print(run_sweep('cache'))\n")

    def run_script(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": str(Path(lg.__file__).parents[1])}
        output = subprocess.check_output([sys.executable, script], cwd=plugin_directory, env=environment, text=True)
        return output.splitlines()

    assert run_script("1") == ["fitted", "fitted", "[111, 111]"]
    edit_file(script, "import threading", "# A new line outside the plugin.\nimport threading")
    assert run_script("2") == ["[111, 111]"]
    edit_file(script, "SCALE = 10", "SCALE = 20")
    assert run_script("3") == ["fitted", "fitted", "[121, 121]"]


def test_the_key_covers_an_installed_plugin(plugin_directory, monkeypatch):
    monkeypatch.setattr("latentgym.evaluation.cache._SITE_DIRECTORIES", (str(plugin_directory),))
    entry_point = importlib.metadata.EntryPoint("scaled", "cached_plugin:Scaled", "latentgym.estimators")
    plugin = Plugin("scaled", entry_point)
    key = compute_cache_key(plugin)
    assert compute_cache_key(plugin) == key
    edit_file(plugin_directory / "cached_plugin.py", "+ 100", "+ 200")
    assert compute_cache_key(plugin) != key


def test_the_key_covers_the_source_of_latentgym(monkeypatch):
    key = compute_cache_key(1)
    monkeypatch.setattr("latentgym.evaluation.cache._hash_package", lambda name: f"edited {name}")
    assert compute_cache_key(1) != key


def test_the_key_covers_the_weights_of_a_policy():
    torch = pytest.importorskip("torch")
    networks = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        networks.append(torch.nn.Linear(2, 2))
    first, equal, different = (compute_cache_key(network) for network in networks)
    assert first == equal != different


@pytest.mark.parametrize("decorate", [functools.cache, numba.njit])
def test_the_key_covers_a_decorated_function(decorate):
    functions = (lambda: 1, lambda: 1, lambda: 2)
    first, equal, different = (compute_cache_key(decorate(function)) for function in functions)
    assert first == equal != different


def flip_middle_byte(content):
    index = len(content) // 2
    return content[:index] + bytes([content[index] ^ 0xFF]) + content[index + 1 :]


@pytest.mark.parametrize("pattern", ["*.pkl", "*.*"])
@pytest.mark.parametrize(
    "corrupt",
    [lambda content: b"", lambda content: content[: len(content) // 2], lambda content: b"\xff" * 50, flip_middle_byte],
    ids=["empty", "truncated", "overwritten", "flipped"],
)
def test_a_damaged_entry_is_recomputed_and_replaced(tmp_path, pattern, corrupt):
    compute_rows = Mock(return_value=ROWS)
    load_or_compute(tmp_path, compute_rows)
    for path in tmp_path.rglob(pattern):
        if path.is_file():
            path.write_bytes(corrupt(path.read_bytes()))
    assert load_or_compute(tmp_path, compute_rows) == ROWS
    assert load_or_compute(tmp_path, compute_rows) == ROWS
    assert compute_rows.call_count == 2


def test_a_sweep_recomputes_an_empty_entry(tmp_path):
    expected = lg.sweep("random", "ho-kalman", 500, 1, cache=tmp_path)
    (path,) = tmp_path.rglob("*.pkl")
    path.write_bytes(b"")
    actual = lg.sweep("random", "ho-kalman", 500, 1, cache=tmp_path)
    pd.testing.assert_frame_equal(actual.drop(columns="fit_seconds"), expected.drop(columns="fit_seconds"))


def test_a_failure_is_not_stored(tmp_path):
    failed_rows = [*ROWS, {"error": "out of memory"}]
    assert load_or_compute(tmp_path, lambda: failed_rows) == failed_rows
    assert load_or_compute(tmp_path, lambda: ROWS) == ROWS


def test_the_key_follows_a_module_that_a_function_imports_and_its_assigned_values(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def get_order():
        import plugin_settings

        return plugin_settings.ORDER

    keys = []
    for order in (1, 40):
        (tmp_path / "plugin_settings.py").write_text(f"ORDER = {order}\n")
        keys.append(compute_cache_key(get_order))
    module = types.ModuleType("user_module")
    for module.ORDER in (1, 4):
        keys.append(compute_cache_key(module))
    assert len(set(keys)) == 4
