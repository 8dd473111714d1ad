"""Write the files in expected/ from the promptopt that is installed.

    python -m tests.release.record NAME ...

Release 185ff66 wrote those in expected/ itself, and release e2b27d9 those in expected/e2b27d9/. They are the two
promises, so a file is only ever recorded from the source of its own release.
"""

import json
import os
import sys
import tempfile
from functools import partial

from tests.release import defaults, stored, traces, warned


def alone(record):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["PROMPTOPT_CACHE"] = f"{folder}/cache"
        traces.prepare()
        return record()


def each_of(names, record):
    return lambda: {name: alone(partial(record, name)) for name in names}


def sample_answers(name):
    stored.unpack()
    return stored.answers(name)


RECORDERS = {name: partial(traces.run_trace, name) for name in traces.RUNS}
RECORDERS |= {"interface": traces.interface, "samples": traces.sample_answers}
RECORDERS |= {
    "e2b27d9/interface": traces.interface,
    "e2b27d9/samples": each_of(stored.SAMPLES, sample_answers),
    "e2b27d9/defaults": each_of(defaults.COMMANDS, defaults.shapes),
    "e2b27d9/warnings": each_of(warned.SITUATIONS, warned.fired),
    "e2b27d9/trace_warnings": each_of(
        traces.RUNS, lambda name: warned.kinds(traces.run_trace(name)["result"]["warnings"])
    ),
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        entries = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in alone(RECORDERS[name]).items())
        (traces.HERE / "expected" / f"{name}.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
