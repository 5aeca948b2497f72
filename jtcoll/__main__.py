import sys

from jtcoll._cli import main

sys.exit(main())
