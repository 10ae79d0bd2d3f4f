"""A stand-in for NVIDIA's management library, compiled to answer the real bindings."""

import subprocess
from typing import NamedTuple

NOT_SUPPORTED = 3


class Card(NamedTuple):
    name: str
    total_mib: int | None  # None for "[N/A]"
    free_mib: int | None
    ats: bool = False
    driver: int = 13000
    capability: int = 89


_SOURCE = """
#include <string.h>
typedef unsigned long long u64;
typedef struct {{ const char *name; u64 total, free; int ats, driver, capability; }} card;
static const card cards[] = {{ {cards} }};
#define CARD cards[handle - 1]
int nvmlInitWithFlags(unsigned flags) {{ return 0; }}
int nvmlShutdown(void) {{ return 0; }}
int nvmlDeviceGetCount_v2(unsigned *count) {{ *count = sizeof cards / sizeof *cards; return 0; }}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *handle) {{
    *handle = index + 1;
    return 0;
}}
int nvmlDeviceGetName(size_t handle, char *name) {{ strcpy(name, CARD.name); return 0; }}
int nvmlDeviceGetMemoryInfo(size_t handle, u64 *memory) {{
    memory[0] = CARD.total << 20, memory[1] = CARD.free << 20, memory[2] = 1 << 20;
    return CARD.total ? 0 : {not_supported};
}}
int nvmlDeviceGetPciInfo_v3(size_t handle, unsigned *pci) {{ pci[5] = handle; return 0; }}
int nvmlSystemGetCudaDriverVersion(int *version) {{ *version = cards[0].driver; return 0; }}
int nvmlDeviceGetCudaComputeCapability(size_t handle, int *major, int *minor) {{
    *major = CARD.capability / 10, *minor = CARD.capability % 10;
    return 0;
}}
#if {any_ats} /* An older driver lacks the function. */
int nvmlDeviceGetAddressingMode(size_t handle, unsigned *mode) {{
    mode[1] = 2 * CARD.ats;
    return 0;
}}
#endif
"""


def bus_id(index):
    return f"0000:{index + 1:02x}:00.0"


def build_nvml(folder, *cards):
    rows = (f'{{"{c.name}", {", ".join(str(int(n or 0)) for n in c[1:])}}}' for c in cards)
    any_ats = int(any(card.ats for card in cards))
    source = _SOURCE.format(cards=", ".join(rows), not_supported=NOT_SUPPORTED, any_ats=any_ats)
    library = folder / "libnvidia-ml.so.1"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"]
    subprocess.run(compiler, input=source.encode(), check=True)
    return library
