"""An index of llama-cpp-python's wheels on loopback, holding the build that the tests run on."""

import sysconfig
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

from localspec.runtime.library.installation import PACKAGE, VERSION


def write_wheel(folder, changes=()):
    """Pack the installed build again. `changes` gives other contents for some of its files."""
    installed, changes = metadata.distribution(PACKAGE), dict(changes)
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    tag = "any" if platform.startswith("macosx") else platform
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"llama_cpp_python-{VERSION}-py3-none-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file in installed.files:
            if (name := file.as_posix()).startswith("llama_cpp") and file.suffix != ".pyc":
                wheel.writestr(name, changes.get(name) or Path(file.locate()).read_bytes())
    return path


@contextmanager
def wheel_index(folder):
    """Serve `folder`, and yield its address with the list of the paths that are asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()
