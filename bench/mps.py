"""A private daemon of NVIDIA's MPS. Only processes that get its settings can find it."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile

from side_by_side import CompareError, note

CONTROL = "nvidia-cuda-mps-control"
CONTROL_SECONDS = 15


def control(settings: dict[str, str], *arguments: str, commands: bytes = b"") -> None:
    try:
        subprocess.run(
            [CONTROL, *arguments],
            env={**os.environ, **settings},
            input=commands,
            timeout=CONTROL_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise CompareError(f"{CONTROL} failed: {error}") from error


class MpsDaemon:
    def __init__(self) -> None:
        self.settings: dict[str, str] = {}

    def start(self) -> dict[str, str]:
        """Gives its settings. It may be running already."""
        if not self.settings:
            folder = tempfile.mkdtemp()
            settings = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
            try:
                control(settings, "-d")
            except CompareError:
                shutil.rmtree(folder)
                raise
            self.settings = settings
        return self.settings

    def stop(self) -> None:
        if not self.settings:
            return
        settings, self.settings = self.settings, {}
        folder = settings["CUDA_MPS_PIPE_DIRECTORY"]
        try:
            control(settings, commands=b"quit\n")
        except CompareError as error:
            note(f"The MPS daemon of {folder} may still be running: {error}")
        else:
            shutil.rmtree(folder, ignore_errors=True)
