"""A workaround that lets the GPU check run on the lavapipe of Debian 12.

It reads every descriptor of a set, used or not, so it crashes once ggml has replaced a scratch
buffer. This library keeps the small objects of destroyed buffers. Their memory is still freed.
"""

import re
import subprocess

_SOURCE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
typedef void *(*Find)(void *, const char *);
static void keep(void) {}
static void *find(const char *finder, void *owner, const char *name);
static void *of_device(void *it, const char *name) { return find("vkGetDeviceProcAddr", it, name); }
static void *find(const char *finder, void *owner, const char *name) {
    if (!strcmp(name, "vkDestroyBuffer")) return keep;
    if (!strcmp(name, "vkGetDeviceProcAddr")) return of_device;
    if (!strcmp(name, "vkGetInstanceProcAddr")) return dlsym(RTLD_DEFAULT, name);
    return ((Find)dlsym(dlopen("libvulkan.so.1", RTLD_NOW), finder))(owner, name);
}
void *vkGetInstanceProcAddr(void *it, const char *name) {
    return find("vkGetInstanceProcAddr", it, name);
}
"""


def is_affected(device_name):
    return bool(re.search(r"llvmpipe \(LLVM 1[0-5]\.", device_name))


def build_workaround(folder):
    """Return the library to preload."""
    library = folder / "keep-buffers.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-", "-ldl"]
    subprocess.run(command, input=_SOURCE.encode(), check=True)
    return library
