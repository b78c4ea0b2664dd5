import sys

from bench.steps.cli import main

sys.exit(main())
