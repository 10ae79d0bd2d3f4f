"""This package wraps llama.cpp, and checks what would abort it. Start with context.py."""

import os

# NVIDIA's driver compiles kernels for a card that is newer than the build, and keeps only so many.
os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(4 * 2**30 - 1))
if os.name == "nt":
    from localspec.runtime.library.windows import forget_missing_toolkits

    forget_missing_toolkits()
