import os
import re
import sys
from pathlib import Path

import pytest

SETTINGS_TABLE = Path(__file__).resolve().parents[2] / "src/config/table.c"


def test_it_describes_the_build_and_the_machine(rondo, build_dir):
    result = rondo("info")
    lines = result.stdout.splitlines()
    assert result.returncode == 0
    assert lines[0].lower() == rondo("version").stdout.strip()
    assert f"Drop-in: {build_dir}/lib/rondo/libnccl.so.2" in lines
    assert f"\nCPUs: {len(os.sched_getaffinity(0))} usable" in result.stdout
    assert re.search(r"^GPU kernels: \S", result.stdout, re.MULTILINE)
    assert re.search(r"^(GPUs: none|GPU 0: .+)$", result.stdout, re.MULTILINE)


def test_hidden_gpus_are_not_listed(rondo):
    assert "\nGPUs: none\n" in rondo("info", env={"CUDA_VISIBLE_DEVICES": ""}).stdout


def test_it_lists_every_setting(rondo):
    names = set(re.findall(r'"((?:RONDO|NCCL)_[A-Z0-9_]+)"', SETTINGS_TABLE.read_text()))
    assert "RONDO_TIMEOUT" in names
    assert names <= set(re.findall(r"\w+", rondo("info", "--settings").stdout))


def test_it_fits_a_screen_and_says_where_the_settings_are(rondo, build_dir):
    unset = {name: "" for name in os.environ if name.startswith(("RONDO_", "NCCL_"))}
    output = rondo("info", env={**unset, "CUDA_VISIBLE_DEVICES": ""}).stdout
    lines = output.replace(str(build_dir), "build").splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    assert "RONDO_TIMEOUT" not in output
    assert "rondo info --settings" in lines[-1]


def test_the_list_has_values_origins_and_help(rondo):
    result = rondo("info", "--settings", env={"RONDO_TIMEOUT": "soon"})
    assert result.returncode == 1
    assert re.search(r"TIMEOUT=soon  \(from the environment.*\n +\w.*\n +Takes ", result.stdout)


@pytest.mark.parametrize("argument", ["--setings", "settings"])
def test_a_bad_argument_is_named(rondo, argument):
    result = rondo("info", argument)
    assert (result.returncode, result.stdout) == (2, "")
    assert argument in result.stderr


def test_it_shows_the_values_in_force(rondo):
    output = rondo("info", env={"RONDO_ISA": "portable", "RONDO_WARN_AFTER": "2.5"}).stdout
    assert "(in use: portable)" in output
    assert "RONDO_WARN_AFTER=2.5  (from the environment; default 60)" in output


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("RONDO_TIMEOUT", "soon"),
        ("RONDO_ALGO", "quickest"),
        ("RONDO_REPLACE_GLOO", "some"),
        ("RONDO_ISA", "avx2" if os.uname().machine == "aarch64" else "neon"),
    ],
)
def test_a_bad_setting_is_an_error_that_names_it(rondo, name, value):
    result = rondo("info", env={name: value})
    assert result.returncode == 1
    assert name in result.stderr
    assert f"{name}={value}" in result.stdout


def test_an_unknown_name_gets_the_nearest_match(rondo):
    result = rondo("info", env={"RONDO_TIMEOUTT": "3"})
    assert result.returncode == 0
    assert {"RONDO_TIMEOUTT", "RONDO_TIMEOUT"} <= set(re.findall(r"\w+", result.stderr))


def test_it_says_when_there_is_no_pytorch_to_ask(rondo, tmp_path):
    def line(**options):
        result = rondo("info", env={"PATH": str(tmp_path), "PYTHONPATH": ""}, **options)
        assert result.returncode == 0
        return re.search(r"^PyTorch: (.*)", result.stdout, re.MULTILINE)[1]

    assert line().startswith("unknown: there is no python3")
    # With -S it sees no installed package.
    (tmp_path / "python3").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    (tmp_path / "python3").chmod(0o755)
    (tmp_path / "torch.py").touch()
    assert line(cwd=tmp_path).startswith("none")


def test_it_names_the_openssl_that_would_encrypt(rondo):
    result = rondo("info", env={"RONDO_ENCRYPT": "1", "NCCL_NET": "Socket", "PATH": ""})
    assert result.returncode == 0
    assert "\nEncryption: TLS 1.3, through OpenSSL " in result.stdout


def test_without_openssl_only_encryption_fails(rondo, tmp_path):
    (tmp_path / "libssl.so.3").touch()
    (tmp_path / "libssl.so.4").touch()
    broken = {"LD_LIBRARY_PATH": str(tmp_path), "PATH": ""}
    result = rondo("info", env=broken)
    assert result.returncode == 0
    assert "\nEncryption: off, and unavailable: neither OpenSSL 3 nor 4 can be" in result.stdout
    result = rondo("info", env={**broken, "RONDO_ENCRYPT": "1"})
    assert result.returncode == 1
    assert "encryption is asked for, but neither OpenSSL 3 nor 4 can be" in result.stdout
