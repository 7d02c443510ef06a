import sys

from everkernel._command import main

sys.exit(main())
