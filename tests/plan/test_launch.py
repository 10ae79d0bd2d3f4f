"""chat's use of the planner, with models that llama.cpp then loads."""

import psutil
import pytest

from localspec.engine.pair import Pair
from localspec.errors import LocalspecError
from localspec.models import install
from localspec.plan.comparison import compare
from localspec.plan.drafting import plan_drafting
from localspec.plan.launch import prepare
from localspec.plan.room import check_room
from localspec.plan.settings import Wish
from localspec.reporting import GIB, MIB, Reporter
from tests.support.commands import error_of, limited, linux_only
from tests.support.pairs import Notices, load_pair
from tests.support.plans import cpu_with, machine
from tests.support.tiny import write_tiny_model


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """Its cache takes 256 bytes a token, and it was trained for very many."""
    path = tmp_path_factory.mktemp("roomy") / "roomy.gguf"
    return str(write_tiny_model(path, metadata={"context_length": 2**30}))


def needed(model, wish):
    return compare(model, wish, cpu_with(GIB), Reporter())[0].footprint.total


@pytest.mark.parametrize(
    ("wish", "change"),
    [(Wish(), "a context of 7,936"), (Wish(context=8192), "a q8_0 cache")],
)
def test_chat_loads_the_plan_that_fit_puts_second(roomy, wish, change):
    here, notices = cpu_with(needed(roomy, wish) - 1), Notices()
    asked, offered, *_ = compare(roomy, wish, here, Reporter())
    assert (asked.fits, offered.fits) == (False, True)
    with Pair(prepare(roomy, wish, notices, here), notices) as pair:
        assert pair.engine.target.capacity == offered.setup.context
        assert pair.settings.kv_type == offered.setup.kv_type
    assert f"more than is free. Using {change}." in notices.text


def test_what_fits_exactly_is_left_alone(roomy):
    notices = Notices()
    launch = prepare(roomy, Wish(), notices, cpu_with(needed(roomy, Wish())))
    assert (launch.settings.context, launch.settings.kv_type, notices.text) == (8192, "f16", "")


def test_flags_are_never_overruled(roomy):
    wish = Wish(context=8192, kv_type="f16")
    here = cpu_with(needed(roomy, wish) - 1)
    with pytest.raises(LocalspecError, match=r"--no-fit.*localspec chat .* --ctx 7936$"):
        prepare(roomy, wish, Reporter(assume_yes=True), here)
    unchecked = Wish(context=8192, kv_type="f16", check_fit=False)
    assert prepare(roomy, unchecked, Reporter(), here).settings.context == 8192


@pytest.mark.parametrize("check_fit", [True, False])
@linux_only
def test_weights_are_resident_once_unless_they_may_have_to_be_paged(roomy, check_fit):
    with load_pair(roomy, check_fit=check_fit):
        is_mapped = any(each.path == roomy for each in psutil.Process().memory_maps())
    assert is_mapped != check_fit


def test_a_draft_that_is_added_later_must_have_room(roomy):
    launch = prepare(roomy, Wish(), Reporter(), cpu_with(needed(roomy, Wish()) + MIB))
    check_room(launch.target, plan_drafting(launch.target, ["lookup"], Reporter()), launch.settings)
    with pytest.raises(LocalspecError, match="roomy with roomy needs"):
        drafting = plan_drafting(launch.target, [roomy], Reporter())
        check_room(launch.target, drafting, launch.settings)


class FetchedError(Exception):
    pass


@pytest.fixture
def fetching(monkeypatch):
    def stop(name, selector, *_):
        raise FetchedError(f"{name}:{selector}")

    monkeypatch.setattr(install, "install", stop)


def test_a_model_that_cannot_fit_is_refused_before_its_download(fetching):
    with pytest.raises(LocalspecError, match="lists the models that fit"):
        prepare("llama-3.3-70b", Wish(), Reporter(), machine(ram=16))
    with pytest.raises(LocalspecError, match=r"localspec chat qwen3-14b:Q4_K_M$"):
        prepare("qwen3-14b:Q8_0", Wish(), Reporter(), machine(ram=14))


def test_without_a_quant_the_download_is_of_one_that_fits(fetching):
    notices = Notices()
    with pytest.raises(FetchedError, match=r"qwen3\.6-27b:IQ4_XS"):
        prepare("qwen3.6-27b", Wish(("lookup",)), notices, machine(ram=18))
    assert "Using the quant IQ4_XS" in notices.text


@linux_only
def test_a_failed_allocation_says_what_to_lower(roomy):
    arguments = ("chat", roomy, "-p", "Hi", "--ctx", 2**24, "--kv-type", "f16")
    message = error_of(*arguments, "--no-fit", preexec_fn=limited("AS", 4 * GIB))
    assert "cannot make a context of 16,777,216 tokens" in message
    assert "try --ctx 8388608 or --kv-type q8_0" in message
    assert "--no-fit tries anyway" in error_of(*arguments[:5], 2**30, "--yes")
