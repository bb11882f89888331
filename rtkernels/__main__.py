from rtkernels.tools.cli import main

raise SystemExit(main())
