import sys

from promptopt.app.cli import main

sys.exit(main())
