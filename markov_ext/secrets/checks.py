"""Derives the stored checks with which a resume detects that a secret has a new value.

A check is a scrypt digest in lower-case hex, followed by an upper-case letter for each trait of the text. The empty
check means that the secret was supplied, but that no stored data depends on its value.
"""

import hashlib
import os
import re
from collections.abc import Iterable

from markov import Worker, compute_fingerprint

SCRYPT_COST = 1 << 14  # with r=8, a derivation takes 16 MiB
MAX_THREADS = 8
DIGEST_BYTES = 8
FORMAT_1_DIGITS = 4
SHORT_TRAIT = "S"
TRAITS = {
    SHORT_TRAIT: r"(?s).{0,23}",  # it may match by coincidence, as `postgres` does in `/usr/lib/postgresql`
    "U": r"[A-Za-z0-9_.~-]*",  # URL encoding and shell quoting leave it unchanged, so they are undetectable
    "Q": r"""[^"'\\\x00-\x1f]*""",  # escaping it for a quoted string leaves it unchanged
}


def derive_digest(text: str, salt: str, byte_count: int = 32) -> str:
    """Return the scrypt digest of `text`, in hex."""
    data = text.encode(errors="surrogatepass")
    salt_data = salt.encode(errors="surrogatepass")
    return hashlib.scrypt(data, salt=salt_data, n=SCRYPT_COST, r=8, p=1, dklen=byte_count).hex()


def compute_traits(text: str) -> str:
    return "".join(letter for letter, pattern in TRAITS.items() if re.fullmatch(pattern, text))


def get_traits(check: str) -> set[str]:
    return TRAITS.keys() & set(check)


def is_format_1_check(check: str) -> bool:
    return len(check) - len(get_traits(check)) == FORMAT_1_DIGITS


def compute_format_1_check(text: str, run_id: str) -> str:
    """Return the 16-bit check of store format 1, which is used only for comparison and is never stored."""
    return compute_fingerprint([run_id, text])[:FORMAT_1_DIGITS] + compute_traits(text)


class CheckCache:
    """Caches the check of each secret text. A run uses one salt, so that equal secrets have equal checks."""

    def __init__(self) -> None:
        self.salt = os.urandom(16).hex()
        self._checks: dict[tuple[str, str], str] = {}

    def get_checks(self, texts: Iterable[str]) -> dict[str, str]:
        """Return the check of each of `texts`. Uncached checks are derived in parallel: scrypt releases the GIL."""
        unique_texts = set(texts)
        missing = [text for text in unique_texts if (self.salt, text) not in self._checks]
        thread_count = min(len(missing), os.process_cpu_count() or 1, MAX_THREADS)
        workers = [self._start_worker(missing[index::thread_count]) for index in range(thread_count)]
        for worker in workers:
            worker.wait_for_completion()
        return {text: self._checks[self.salt, text] for text in unique_texts}

    def _start_worker(self, texts: list[str]) -> Worker:
        def derive_checks() -> None:
            for text in texts:
                self._checks[self.salt, text] = derive_digest(text, self.salt, DIGEST_BYTES) + compute_traits(text)

        return Worker(derive_checks)
