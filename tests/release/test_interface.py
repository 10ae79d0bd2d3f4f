"""No release's interface may lose anything. Each interface.txt is what `observe` saw of one."""

import re
from pathlib import Path

from localspec.sampling import Sampling
from testkit.clients.interface import observe
from testkit.surroundings.other_programs import empty_user_folder

FOLDER = Path(__file__).parent


def test_no_flag_json_field_route_or_python_name_is_lost(models, hub, tmp_path, monkeypatch):
    # With no cached wheel and no source, `setup` cannot replace the llama.cpp that is installed.
    empty_user_folder(tmp_path / "user", monkeypatch)
    monkeypatch.setenv("LOCALSPEC_LLAMA_SOURCE", str(tmp_path / "no-source"))
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    present = observe(tmp_path, models, hub)
    # A model may now advise on sampling, so these defaults are those of one that does not.
    for name, value in vars(Sampling()).items():
        flag = f"--{name.replace('_', '-')} {'N' if isinstance(value, int) else 'X'}"
        flags = {f"flag {command} {flag}" for command in ("chat", "serve")}.intersection(present)
        present += [f"{each}: default: {value}" for each in flags]
        if f"python stream({name}=None)" in present:
            present.append(f"python stream({name}={value})")
    for release in ("7395e8a", "383023e"):
        promised = (FOLDER / release / "interface.txt").read_text("utf-8").splitlines()
        lost = set(each_choice(promised)) - set(each_choice(present))
        assert len(promised) > 500 and sorted(lost) == [], release


def each_choice(facts):
    """A flag may gain choices."""
    for fact in facts:
        found = re.fullmatch(r"(flag .*)<(.*)>(.*)", fact)
        yield from (found[1] + it + found[3] for it in found[2].split("|")) if found else [fact]
