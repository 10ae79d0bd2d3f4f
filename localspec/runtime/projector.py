"""A projector loaded in llama.cpp's mtmd."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from localspec.errors import AllocationError, LocalspecError
from localspec.runtime.batches.image_tokens import ImageChunk, image_tokens
from localspec.runtime.library import native
from localspec.runtime.library.devices import Device
from localspec.runtime.model import Model


class Picture(Protocol):
    @property
    def digest(self) -> str: ...

    @property
    def size(self) -> tuple[int, int]:
        """This is the width and the height of `pixels`."""

    def pixels(self) -> NDArray[np.uint8]:
        """Return [row, column, RGB]."""


class ImagePrompt(NamedTuple):
    tokens: list[int]
    """These tokens include the text that the model wants around an image and its tiles."""
    chunks: dict[int, ImageChunk]
    """Each chunk is found by its first token."""


class Projector:
    """Any thread may call `read`. Only the engine's may evaluate a chunk."""

    def __init__(
        self,
        path: Path,
        model: Model,
        gpu: Device | None,
        threads: int,
        most_tokens: int,
        batch: int,
    ) -> None:
        self._mtmd = mtmd = _library()
        self._name, self._batch = model.name, batch
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.device = gpu is not None, gpu.handle if gpu else None
        params.n_threads, params.image_max_tokens = threads, most_tokens
        params.print_timings = False
        native.take_error()
        self._handle = mtmd.mtmd_init_from_file(os.fsencode(path), model.handle, params)
        if not self._handle:
            reason = native.take_error().partition("\n")[0].removeprefix("error: ")
            cause = f"llama.cpp cannot load {path} for {model.name}: {reason}."
            if native.means_out_of_memory(reason):
                raise AllocationError(cause, "Try --images cpu, or lower --ctx.")
            raise LocalspecError(cause, "Give the model's own with --mmproj FILE.")
        self._prepared, self._latest = ExitStack(), ("", list[Any]())

    def read(self, picture: Picture) -> ImagePrompt:
        """The picture's size alone gives its tokens. Its pixels are read only on a cache miss."""
        mtmd, prompt = self._mtmd, ImagePrompt([], {})
        with self._chunks(picture.size, None) as chunks:
            for index, chunk in enumerate(chunks):
                count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
                if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                    text = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.c_size_t())
                    prompt.tokens.extend(text[:count])
                    continue
                if count > self._batch and mtmd.mtmd_decode_use_non_causal(self._handle, chunk):
                    cause = f"{self._name} needs {count} tokens of an image in one batch."
                    raise LocalspecError(cause, "Raise --ctx, or send a smaller image.")
                prompt.tokens.extend(tokens := image_tokens(f"{picture.digest} {index}", count))
                positions = mtmd.mtmd_input_chunk_get_n_pos(chunk)
                evaluate = partial(self._evaluate, picture, index, count)
                prompt.chunks[tokens[0]] = ImageChunk(tokens, positions, evaluate)
        return prompt

    def close(self) -> None:
        """Call once, before closing the model."""
        self._prepared.close()
        self._mtmd.mtmd_free(self._handle)

    def _evaluate(
        self, picture: Picture, index: int, rows: int, context: Any, sequence: int, position: int
    ) -> None:
        mtmd, handle = self._mtmd, self._handle
        if self._latest[0] != picture.digest:  # Its tiles are cut once for all of them.
            self._latest = ("", [])
            self._prepared.close()
            chunks = self._prepared.enter_context(self._chunks(picture.size, picture.pixels()))
            self._latest = picture.digest, chunks
        chunk = self._latest[1][index]
        assert mtmd.mtmd_input_chunk_get_n_tokens(chunk) == rows, "its size gave the same count"
        native.check(mtmd.mtmd_encode_chunk(handle, chunk))
        encoded, end = mtmd.mtmd_get_output_embd(handle), ctypes.c_int32()
        no_callback: Callable[..., int] = mtmd.mtmd_helper_post_decode_callback()
        native.check(
            mtmd.mtmd_helper_decode_image_chunk(
                handle,
                context,
                chunk,
                encoded,
                position,
                sequence,
                self._batch,
                end,
                no_callback,
                None,
            )
        )

    @contextmanager
    def _chunks(
        self, size: tuple[int, int], pixels: NDArray[np.uint8] | None
    ) -> Iterator[list[Any]]:
        mtmd = self._mtmd
        assert pixels is None or pixels.shape == (size[1], size[0], 3), "mtmd reads so many bytes"
        data = None if pixels is None else pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        bitmap, chunks = mtmd.mtmd_bitmap_init(*size, data), mtmd.mtmd_input_chunks_init()
        try:
            marker = mtmd.mtmd_default_marker()
            text = mtmd.mtmd_input_text(marker, len(marker), False, True)
            if mtmd.mtmd_tokenize(self._handle, chunks, text, (ctypes.c_void_p * 1)(bitmap), 1):
                cause = f"{self._name} cannot read an image of {size[0]} by {size[1]} pixels."
                raise LocalspecError(cause, "Crop it, or scale it.")
            count = mtmd.mtmd_input_chunks_size(chunks)
            yield [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(count)]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)


def has_library() -> bool:
    try:
        return bool(_library())
    except LocalspecError:
        return False


def _library() -> Any:
    native.start()
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError):
        cause = "This build of llama.cpp lacks mtmd, which reads images."
        raise LocalspecError(cause, "Run `localspec setup`.") from None
    mtmd_cpp.mtmd_helper_log_set(native.log_callback, ctypes.c_void_p())
    return mtmd_cpp
