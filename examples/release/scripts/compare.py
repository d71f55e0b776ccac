"""compare.py OLD NEW: prints major, minor or patch, and fails unless NEW is the later version."""

import sys

old, new = ([int(part) for part in version.split(".")] for version in sys.argv[1:])
if new <= old:
    sys.exit(f"{sys.argv[2]} does not come after {sys.argv[1]}")
if new[:1] != old[:1]:
    print("major")
elif new[:2] != old[:2]:
    print("minor")
else:
    print("patch")
