"""What a file is, by its first bytes, when it was meant to be a model."""

import re

from localspec.errors import LocalspecError

SIGNATURE_BYTES = 256
FETCH_AGAIN = "Download it again (`localspec rm`, then `localspec pull`, if localspec fetched it)."
_GET_GGUF = "Get a GGUF build of the model."
_USE_THE_ADDRESS = "Pass the model's huggingface.co address as MODEL instead."

_TEXT = rb"(\xef\xbb\xbf)?\s*"
_LFS_POINTER = (_TEXT + b"version https://git-lfs", "a Git LFS pointer",
                "Run `git lfs pull` to get the weights.")  # fmt: skip
_OTHER_FILES = (
    (rb"\Z", "empty", FETCH_AGAIN),
    _LFS_POINTER,
    (rb".{4}\0{4}\s*\{", "a safetensors file", _GET_GGUF),
    (_TEXT + rb"<(!|html|head|body|meta)", "a web page", _USE_THE_ADDRESS),
    (_TEXT + rb'(\{\s*"|<\?xml)', "JSON or XML, such as a server's error", _USE_THE_ADDRESS),
    (rb"PK\x03\x04", "a ZIP archive or a PyTorch checkpoint", _GET_GGUF),
    (rb"lmgg|fmgg|tjgg", "in llama.cpp's old GGML format", _GET_GGUF),
    (rb"\0{64}", "an unfinished download that begins with zeros", FETCH_AGAIN),
)


def check_is_gguf(name: str, start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    for signature, description, fix in _OTHER_FILES:
        if re.match(signature, start, re.IGNORECASE | re.DOTALL):
            raise LocalspecError(f"{name} is {description}, not a GGUF file.", fix)
    if b"GGUF".startswith(start):
        raise LocalspecError(f"{name} is truncated inside its header.", FETCH_AGAIN)
    raise LocalspecError(f"{name} is not a GGUF file.", _GET_GGUF)


def refuse_lfs_pointer(name: str, start: bytes, expected: str) -> None:
    signature, description, fix = _LFS_POINTER
    if re.match(signature, start):
        raise LocalspecError(f"{name} is {description}, not {expected}.", fix)
