"""A page in headless Chromium, served from a folder on the loopback address."""

import json
import os
import queue
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

SECONDS = 180
FLAGS = (
    "--headless --enable-unsafe-webgpu --use-webgpu-adapter=swiftshader --disable-gpu-watchdog --disable-quic "
    "--no-first-run --disable-background-networking --disable-component-update --disable-sync"
)


@contextmanager
def page(site, script):
    """Gives a queue of what the script posts, and one of the answers that its posts wait for."""
    if not (browser := shutil.which("chromium")):
        (pytest.fail if os.environ.get("ATTN_TUNE_TEST_ALL") else pytest.skip)("needs chromium")
    shutil.copy(script, site)
    (site / "index.html").write_text(f'<script type="module" src="{script.name}"></script>')
    posted, answers = queue.Queue(), queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            posted.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if (answer := answers.get()) is not None:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [*FLAGS.split(), f"--user-data-dir={site / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
        process = subprocess.Popen([browser, *flags, f"http://127.0.0.1:{server.server_port}/"], process_group=0)
        try:
            yield posted, answers
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            answers.put(None)
            server.shutdown()
