"""The host's 2 MiB pages."""

from pathlib import Path

POOL = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")


def free() -> int:
    return int((POOL / "free_hugepages").read_text())


def reserve(pages: int = 128) -> None:
    """Adds to the pool until `pages` are free. It is never shrunk: others may be counting on it."""
    if (missing := pages - free()) > 0:
        total = POOL / "nr_hugepages"
        total.write_text(str(int(total.read_text()) + missing))
    if free() < pages:
        raise MemoryError(f"the kernel could not reserve {pages} huge pages")
