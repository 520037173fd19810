import sys

from engine_launch.cli import main

sys.exit(main())
