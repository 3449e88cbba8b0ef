#!/bin/bash
# KeOps compiles each formula with -O3 and link-time optimisation, which no tiny input repays.
# Nearly half of the rest goes into parsing pybind11, so that is done once.
header="$KEOPS_CACHE_FOLDER/pybind11.h"
quick=(-Og -fno-lto)
if [[ "$*" == *pykeops_cpp* && -d "$KEOPS_CACHE_FOLDER" ]]; then
  if [[ ! -e "$header" ]]; then
    echo '#include <pybind11/pybind11.h>' > "$header"
    flags=$(printf '%s\n' "$@" | grep -E '^-(I|f|std)')
    g++ $flags "${quick[@]}" -x c++-header "$header" -o "$header.new" && mv "$header.new" "$header.gch"
  fi
  quick+=(-include "$header")
fi
exec g++ "$@" "${quick[@]}"
