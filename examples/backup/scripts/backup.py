"""list DESTINATION DIRECTORIES | pack DIRECTORY ARCHIVE | restore ARCHIVE. Each prints its result as JSON."""

import hashlib
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

SAMPLE_PACKAGES = ("asyncio", "email", "json", "logging")


def list_directories(destination, directories):
    paths = [Path(name).expanduser().resolve() for name in json.loads(directories)]
    paths = paths or [Path(os.__file__).parent / name for name in SAMPLE_PACKAGES]
    for path in paths:
        if not path.is_dir():
            sys.exit(f"{path} is not a directory")
    target = Path(destination or tempfile.mkdtemp(prefix="markov-backup-")).expanduser().resolve()
    target.mkdir(parents=True, exist_ok=True)
    entries = [{"name": path.name, "path": str(path), "archive": f"{target / path.name}.tar.gz"} for path in paths]
    return {"destination": str(target), "directories": entries}


def compute_digest(files):
    """Return one SHA-256 digest of the names and contents of (name, open file) pairs."""
    digest = hashlib.sha256()
    for name, file in files:
        digest.update(os.fsencode(name))
        with file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def create_archive(directory, archive):
    root = Path(directory)
    temporary_path = f"{archive}.part"
    paths = sorted(path for path in root.rglob("*") if "__pycache__" not in path.parts)
    with tarfile.open(temporary_path, "w:gz") as tar:
        for path in paths:
            tar.add(path, str(path.relative_to(root.parent)), recursive=False)
    os.replace(temporary_path, archive)  # atomic, so that the step can be interrupted and repeated
    files = [path for path in paths if path.is_file() and not path.is_symlink()]
    return {
        "name": os.path.basename(archive),
        "files": len(files),
        "bytes": sum(path.stat().st_size for path in files),
        "packed": os.path.getsize(archive),
        "digest": compute_digest((path.relative_to(root.parent), path.open("rb")) for path in files),
    }


def read_archive(archive):
    with tarfile.open(archive) as tar:
        members = (member for member in tar if member.isfile() or member.islnk())
        return {"digest": compute_digest((member.name, tar.extractfile(member)) for member in members)}


if __name__ == "__main__":
    commands = {"list": list_directories, "pack": create_archive, "restore": read_archive}
    print(json.dumps(commands[sys.argv[1]](*sys.argv[2:])))
