"""TVM's web runtime in Chromium, driven call by call. docs/relax.md says what it needs."""

import base64
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from chromium import SECONDS, page
from tvm.support.emcc import create_tvmjs_wasm, find_wasm_lib

WEB = {"kind": "webgpu", "host": {"kind": "llvm", "mtriple": "wasm32-unknown-unknown-wasm"}}
SCRIPT = "tvmjs.bundle.js"


class BrowserError(Exception):
    pass


@dataclass
class Remote:
    """One of the page's objects."""

    browser: "Browser"
    number: int

    def __getitem__(self, name):
        """A virtual machine's function."""
        return partial(self.browser.ask, "callMachine", self, name)

    def numpy(self):
        shape, dtype, data = self.browser.ask("download", self)
        return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)


class Browser:
    tvm_target = tvm.target.Target(WEB)

    def __init__(self, site, posted, answers):
        self._site, self._posted, self._answers = site, posted, answers
        self._receive()

    @classmethod
    @contextmanager
    def open(cls, site):
        if not (shutil.which("emcc") and all(find_wasm_lib(x, optional=True) for x in (SCRIPT, "wasm_runtime.bc"))):
            pytest.skip("needs emcc, and TVM's web runtime built under $TVM_HOME")
        shutil.copy(find_wasm_lib(SCRIPT)[0], site)
        with page(site, Path(__file__).with_name("browser.js")) as queues:
            yield cls(site, *queues)

    def load(self, executable):
        """As objects, since Emscripten cannot read the bitcode of a later LLVM than its own."""
        executable.export_library(self._site / "model.wasm", fcompile=partial(create_tvmjs_wasm, options=["-O1"]))
        return self.ask("load", "model.wasm")

    def upload(self, array):
        return self.ask("upload", list(array.shape), array.dtype.name, base64.b64encode(array.tobytes()).decode())

    def global_function(self, name):
        return partial(self.ask, "callGlobal", name)

    def ask(self, action, *arguments):
        self._answers.put([action, *map(_encoded, arguments)])
        return self._receive()

    def _receive(self):
        if "error" in (reply := self._posted.get(timeout=SECONDS)):
            raise BrowserError(reply["error"])
        return Remote(self, reply["object"]) if "object" in reply else reply.get("value")


def _encoded(value):
    if isinstance(value, Remote):
        return {"object": value.number}
    if isinstance(value, tvm_ffi.Shape):
        return {"shape": list(value)}
    return {"integer": value} if isinstance(value, int) else value
