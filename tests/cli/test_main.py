import re


def test_version(rondo):
    result = rondo("--version")
    assert result.returncode == 0
    assert re.fullmatch(r"rondo \d+\.\d+\.\d+\n", result.stdout)


def test_no_command_prints_the_usage(rondo):
    result = rondo()
    assert result.returncode == 2
    assert result.stderr == rondo("--help").stdout
    assert result.stderr.startswith("usage: rondo")


def test_unknown_command_is_named(rondo):
    result = rondo("frobnicate")
    assert result.returncode == 2
    assert "'frobnicate'" in result.stderr
