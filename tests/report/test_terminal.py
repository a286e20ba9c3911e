from opassay.data.findings import Finding, Status
from opassay.report import terminal


def test_names_stay_text(capsys):
    name = "[bold]x[/red] :smile: \x1b[2J"
    terminal.Terminal().show([Finding(name, {}, "accuracy", Status.FAIL, f"Error in '{name}'.")])
    assert capsys.readouterr().out.count("[bold]x[/red] :smile: \\x1b[2J") == 2


def test_long_work_shows_progress_in_a_log(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now[0])
    report = terminal.Terminal()
    for now[0] in (1, 11, 12):
        report.progress("computing the truth", now[0] / 100)
    assert capsys.readouterr().err == "... computing the truth (11%)\n"


def test_the_bar_is_drawn_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    report = terminal.Terminal()
    report.progress("rope[fp16]", 0.5)
    report.close()
    assert "rope[fp16]" in capsys.readouterr().err
