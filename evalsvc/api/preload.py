"""Imports a slow library while the workers play, instead of after."""

import sys
import threading
from importlib import import_module


def preload(module: str) -> None:
    if module not in sys.modules:
        threading.Thread(target=import_module, args=(module,), name="preload").start()
