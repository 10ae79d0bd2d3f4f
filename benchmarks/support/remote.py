"""An object that lives in a process of its own, where it can have other kernels than ours."""

import multiprocessing
import os
import time

_SPIN_SECONDS = 0.01  # for which idle OpenMP threads still hold their cores


class Remote:
    """Calls of its methods go to `make(*arguments)` in a child process.

    `kernels` is a value of LOCALSPEC_KERNELS.
    """

    def __init__(self, kernels, make, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(theirs, kernels, make, arguments))
        self._child.start()
        theirs.close()
        self._pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        self._child.join()

    def __getattr__(self, method):
        def call(*arguments):
            self._pipe.send((method, arguments))
            result = self._pipe.recv()
            time.sleep(_SPIN_SECONDS)
            return result

        return call


def _serve(pipe, kernels, make, arguments):
    os.environ["LOCALSPEC_KERNELS"] = kernels
    served = make(*arguments)
    pipe.send(None)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(served, method)(*arguments))
