"""Check the JavaScript, CSS and HTML of `serve`'s page with Biome. `--write` formats them."""

import shutil
import subprocess
import sys

BIOME = "@biomejs/biome@2.6.12"


def main():
    if not (npx := shutil.which("npx")):
        return "Checking the page needs Node.js, with npx on the path."
    check = ["check", "--error-on-warnings", *sys.argv[1:], "localspec/server/page"]
    return subprocess.call([npx, "--yes", BIOME, *check])


if __name__ == "__main__":
    sys.exit(main())
