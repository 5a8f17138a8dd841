"""A program that renders the first page of a PDF on standard input as a PNG on standard output.

Its argument is the length of the longer side in pixels. It runs in its own process, because
rendering a PDF can take unbounded time and memory, and pdfium is not thread-safe.
"""

import resource
import sys

import pypdfium2

MAX_MEMORY_BYTES = 2**30

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    page = pypdfium2.PdfDocument(sys.stdin.buffer.read())[0]
    longer_side_px = int(sys.argv[1])
    bitmap = page.render(scale=longer_side_px / max(page.get_size()))
    bitmap.to_pil().save(sys.stdout.buffer, "PNG", compress_level=1)
