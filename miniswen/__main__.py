import sys

from miniswen.cli.main import main

sys.exit(main())
