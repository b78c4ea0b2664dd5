import sys

from bench.cost_model.cli import main

sys.exit(main())
