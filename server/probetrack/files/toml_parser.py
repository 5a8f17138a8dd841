"""A program that parses TOML from standard input, and writes the pickled document or error message.

It runs in its own process under resource limits, because tomllib allocates about 1 KiB for each
table, and time and memory quadratic in the number of parts of a dotted key.
"""

import pickle
import resource
import sys
import tomllib

MAX_MEMORY_BYTES = 512 * 2**20
MAX_CPU_TIME_S = 30

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_TIME_S, MAX_CPU_TIME_S))
    try:
        output = pickle.dumps(tomllib.load(sys.stdin.buffer))
    except (ValueError, RecursionError) as error:
        output = pickle.dumps(str(error))
    sys.stdout.buffer.write(output)
