import shlex
from pathlib import Path

import pytest

from opassay.data.run_file import read_run

CASES = """
import ctypes, itertools, time
import torch
import opassay as oa

def inputs():
    return (torch.randn(4, 16),)

def crashes(x): ctypes.string_at(0)
def hangs(x): time.sleep(600)
def wrong(x): return x * 2.01
def right(x): return x + x

@oa.case(crashes, wrong, right, inputs=inputs)
def double(x): return 2 * x

@oa.case(hangs, inputs=inputs)
def stuck(x): return 2 * x

@oa.case(right, inputs=[inputs, lambda: (torch.randn(3),)], dtypes=["fp16", "bf16"])
def shapes(x): return 2 * x

calls = itertools.count()
def varies(x): return x / 3 if next(calls) % 2 else x * (1 / 3)

@oa.case(varies, inputs=inputs)
def steady(x): return x / 3

@oa.case(varies, inputs=inputs, deterministic=False)
def unsteady(x): return x / 3
"""


@pytest.fixture
def cases(tmp_path):
    path = tmp_path / "my cases.py"
    path.write_text(CASES)
    return path


def test_the_run_goes_on_after_a_crash(cli, cases, tmp_path):
    result = cli("run", tmp_path, "-k", "not stuck", "--out", tmp_path / "out")
    findings = read_run(tmp_path / "out").findings
    failed = {(f.case, f.variant["candidate"], f.check): f for f in findings if f.status == "fail"}
    assert result.exit_code == 1
    assert list(failed) == [
        ("double", "crashes", "accuracy"),
        ("double", "wrong", "accuracy"),
        ("steady", "varies", "stability"),
    ]
    assert "SIGSEGV" in failed["double", "crashes", "accuracy"].message
    assert sum(f.case == "shapes" and f.status == "pass" for f in findings) == 2 * 2 * 5
    assert [f.status for f in findings if f.case == "unsteady"] == ["pass"] * 4
    wrong = failed["double", "wrong", "accuracy"]
    again = cli(*shlex.split(wrong.evidence["replay"])[1:])
    assert wrong.message in again.output and "1 passed, 1 failed" in again.output


def test_a_hung_kernel_times_out(cli, cases):
    result = cli("run", cases, "-k", "stuck", "--timeout", "2")
    assert result.exit_code == 1
    assert "no answer within 2 s" in result.output


@pytest.mark.parametrize(
    ("content", "options", "text"),
    [
        ("import opassay", [], "No cases were found"),
        ("import opassay\n1 / 0", [], "ZeroDivisionError"),
        ("import opassay as oa\noa.case(abs, inputs=tuple, dtypes=['half'])", [], "Choose from"),
        (CASES, ["-k", "absent"], "matches none"),
        (CASES, ["-k", "double and"], "Cannot read -k"),
    ],
    ids=["none", "broken", "dtype", "unmatched", "expression"],
)
def test_nothing_checked_is_exit_2(cli, tmp_path, content, options, text):
    (tmp_path / "some-cases.py").write_text(content)
    result = cli("run", tmp_path / "some-cases.py", *options)
    assert result.exit_code == 2
    assert text in result.output


def test_cases_that_share_a_name_all_run(cli, tmp_path):
    (tmp_path / "looped.py").write_text(
        "import torch, opassay as oa\n"
        "for kernel in (torch.cos, torch.sin):\n"
        "    @oa.case(kernel, inputs=lambda: (torch.randn(8),))\n"
        "    def sine(x): return x.sin()\n"
    )
    result = cli("run", tmp_path / "looped.py")
    assert "FAIL  sine  cos" in result.output and "PASS  sine_2  sin" in result.output


def test_the_examples_pass(cli):
    result = cli("run", Path(__file__).parents[2] / "examples", "--strict")
    assert result.exit_code == 0, result.output


def test_each_folder_gets_its_own_kernel_and_no_case_is_lost(cli, tmp_path):
    for folder, factor in (("a", 3), ("b", 4), ("c", 3)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "my_kernel.py").write_text(f"def kernel(x): return {factor} * x")
        (tmp_path / folder / "factory.py").write_text(
            "import torch, opassay as oa\n"
            "def make(kernel): return oa.case(kernel, inputs=lambda: torch.randn(8))(lambda x: 3 * x)"
        )
        (tmp_path / folder / "cases.py").write_text(
            "import torch, opassay\nfrom factory import make\nfrom my_kernel import kernel\n"
            "def late(x):\n    import my_kernel\n    return my_kernel.kernel(x)\n"
            "for name in {'kernel', 'late'}:\n    make(globals()[name])"
        )
    cli("run", tmp_path, "--repeats=0", "--out", tmp_path)
    accuracy = [f.status for f in read_run(tmp_path).findings if f.check == "accuracy"]
    assert accuracy == ["pass", "pass", "fail", "fail", "pass", "pass"]
