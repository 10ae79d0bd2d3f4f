"""Fail unless the installed localspec sets llama.cpp up, and runs its own kernels inside it."""

import json
import subprocess
import sys


def main():
    # Like any command, this installs llama.cpp first.
    output = subprocess.check_output([sys.executable, "-P", "-m", "localspec", "doctor", "--json"])
    report = json.loads(output)
    print(f"Backend: {report['backend']}. Kernels: {report['kernels']}. {report['kernels_reason']}")
    return int(report["kernels"] == "stock")


if __name__ == "__main__":
    sys.exit(main())
