"""Imports slow libraries while the workers play, instead of after."""

import sys
import threading
from importlib import import_module


def preload(*modules: str) -> None:
    if missing := [module for module in modules if module not in sys.modules]:
        threading.Thread(target=lambda: list(map(import_module, missing)), name="preload").start()
