"""`python -m mf_scale` is the `mf-scale` command."""

from mf_scale.cli import main

raise SystemExit(main())
