"""Servers whose backend can be told to misbehave. `launcher.py` lists the faults."""

import sys
from pathlib import Path

from tests.support.server import Server

LAUNCHER = [sys.executable, str(Path(__file__).with_name("launcher.py"))]


class FaultyServer(Server):
    """Runs the scripted backend, unless the flags name another."""

    def __init__(self, folder, *flags, faults="", env=None, **options):
        self._fault_file = folder / "faults"
        self.inject(faults)
        backend = () if "--backend" in flags else ("--backend", "synthetic")
        env = {"FAULT_FILE": self._fault_file, **(env or {})}
        super().__init__(*backend, *flags, env=env, command=LAUNCHER, **options)

    def inject(self, faults):
        new = self._fault_file.with_suffix(".new")
        new.write_text(faults)
        new.replace(self._fault_file)

    def recover(self):
        self.inject("")
