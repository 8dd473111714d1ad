import sys

from promptopt.cli.main import main

sys.exit(main())
