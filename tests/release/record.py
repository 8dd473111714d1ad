"""Write the files in expected/ from the promptopt that is installed.

    python -m tests.release.record [NAME ...]

They were written by release 185ff66. Record a run again only when its result is meant to change, and say why in
the commit. Never record `interface` or `samples` again: they are the two promises.
"""

import json
import os
import sys
import tempfile
from functools import partial

from tests.release import traces

RECORDERS = {name: partial(traces.run_trace, name) for name in traces.RUNS}
RECORDERS |= {"interface": traces.interface, "samples": traces.sample_answers}

if __name__ == "__main__":
    for name in sys.argv[1:] or traces.RUNS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            traces.prepare()
            entries = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in RECORDERS[name]().items())
            (traces.HERE / "expected" / f"{name}.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
