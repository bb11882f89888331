from rtkernels.cli import main

raise SystemExit(main())
