#!/bin/sh
# KeOps compiles each formula with -O3 and link-time optimisation, which no tiny input repays.
exec g++ "$@" -Og -fno-lto
